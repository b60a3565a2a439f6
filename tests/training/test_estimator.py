"""The life of a trainer: scikit-learn's conventions, warm starts, stopping, failing and devices."""

import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import onnxruntime
import pytest
from sklearn.base import clone, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ortbridge as ob
from ortbridge import _events
from tests.models import parse, randn, run

from .support import assert_close, assert_equal, both_trainers, constant_rate, forward_backward, mlp, regression

X, Y = regression()
HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


@both_trainers
def test_results_and_the_trained_model(make):
    model = mlp()
    trainer = make(model)
    with pytest.raises(NotFittedError):
        trainer.predict(X)
    trainer.fit(X, Y)
    predicted = run(trainer.get_trained_onnx(model), {"X": X})[0][:, 0]
    np.testing.assert_allclose(trainer.predict(X), predicted, atol=1e-6)
    np.testing.assert_allclose(trainer.losses(X, Y), (predicted - Y) ** 2 / 2, atol=1e-6)
    assert trainer.score(X, Y) == pytest.approx(r2_score(Y, predicted), abs=1e-5)
    assert (trainer.n_iter_, trainer.n_features_in_, trainer.loss_curve_) == (3, 4, trainer.train_losses_)
    assert trainer.elapsed_time_ > 0
    assert is_regressor(trainer) and not hasattr(trainer, "predict_proba") and not hasattr(trainer, "classes_")
    assert model == mlp()
    assert len(repr(trainer)) < 300


@both_trainers
def test_warm_starts_and_partial_fit(make):
    settings = {
        "learning_rate": ob.LearningRateAdam(0.01, learning_rate="invscaling"),
        "shuffle": True,
        "random_state": 0,
    }
    whole = make(mlp(), max_iter=4, **settings).fit(X, Y)
    first = whole.get_state()
    assert_equal(whole.fit(X, Y).get_state(), first)
    halves = make(mlp(), max_iter=2, warm_start=True, **settings).fit(X, Y)
    halves = pickle.loads(pickle.dumps(halves)).fit(X, Y)
    assert_equal(halves.get_state(), first)
    assert halves.train_losses_ == whole.train_losses_
    pieces = make(mlp(), **settings)
    for _ in range(4):
        pieces.partial_fit(X, Y)
    assert_equal(pieces.get_state(), first)


def test_settings_changed_between_warm_fits_take_effect():
    trainer = forward_backward(mlp(), warm_start=True, learning_rate="Nesterov").fit(X, Y)
    reached = trainer.get_trained_onnx()
    trainer.set_params(weights_to_train=["w2"], learning_loss="l1", learning_rate=constant_rate()).fit(X, Y)
    expected = forward_backward(reached, "l1", weights_to_train=["w2"]).fit(X, Y).get_trained_onnx()
    assert_close(trainer.get_state(), ob.trainable_weights(expected))


def test_fresh_weights_are_fan_scaled():
    model = parse(
        """f (float[N, 40] X) => (float[N, 60] Y) { a = Gemm(X, w, b)  Y = LayerNormalization(a, scale, shift) }""",
        **{name: randn(*shape) for name, shape in {"w": (40, 60), "b": (60,), "scale": (60,), "shift": (60,)}.items()},
    )
    trainer = forward_backward(model, warm_start=False, learning_rate=0, random_state=0)
    state = trainer.fit(randn(5, 40), randn(5, 60)).get_state()
    for name in ("w", "b"):
        assert 0.9 < np.abs(state[name]).max() / np.sqrt(6 / 100) <= 1
    assert (state["scale"] == 1).all() and (state["shift"] == 0).all()
    assert_equal(trainer.fit(randn(5, 40), randn(5, 60)).get_state(), state)


def test_state_access():
    trainer = forward_backward(mlp(), warm_start=True)
    assert_equal(trainer.get_state(), ob.trainable_weights(mlp()))
    bias = np.full((1, 1), 3, np.float32)
    trainer.set_state({"b2": bias}).get_state()["b2"][:] = 9
    assert_equal(trainer.fit(X, Y).trained_coef_, forward_backward(mlp(b2=bias)).fit(X, Y).get_state())
    with pytest.raises(ob.ModelError, match="did you mean 'b2'"):
        trainer.set_state({"B2": bias})
    for wrong in (np.ones(3), bias * np.nan):
        with pytest.raises(ob.InputError, match="'b2'"):
            trainer.set_state({"b2": wrong})


@pytest.mark.parametrize(("every", "count"), [(0.5, 2), (2, 3), (0.1, 6)])
def test_validation(every, count):
    trainer = forward_backward(mlp(), max_iter=6, validation_every=every, learning_penalty=ob.ElasticLearningPenalty(1))
    trainer.fit(X, Y, X_val=X[:7], y_val=Y[:7])
    assert len(trainer.validation_losses_) == count
    assert trainer.validation_losses_[-1] == pytest.approx(trainer.losses(X[:7], Y[:7]).mean())


def test_early_stopping_restores_the_best_weights():
    states = []
    trainer = forward_backward(mlp(), max_iter=50, early_stopping=True, n_iter_no_change=3, tol=0)
    trainer.set_params(callbacks=lambda t: states.append(t.get_state())).fit(X, Y, X_val=X, y_val=-Y)
    best = int(np.argmin(trainer.validation_losses_))
    assert (trainer.best_iter_, trainer.n_iter_) == (best + 1, best + 4)
    assert_equal(trainer.get_state(), states[best])


def test_early_stopping_never_trains_on_the_rows_that_it_holds_out():
    model = parse("f (float[N, 20] X) => (float[N, 1] Y) { Y = MatMul(X, w) }", w=np.zeros((20, 1), np.float32))
    trainer = forward_backward(model, early_stopping=True, validation_fraction=0.25).fit(np.eye(20), np.ones(20))
    assert np.count_nonzero(trainer.get_state()["w"]) == 15
    assert trainer.validation_losses_ == [0.5] * 3


def test_a_callback_stops_the_fit():
    trainer = forward_backward(mlp(), max_iter=50, callbacks=[lambda t: t.n_iter_ == 3]).fit(X, Y)
    assert_equal(trainer.get_state(), forward_backward(mlp()).fit(X, Y).get_state())


@both_trainers
@pytest.mark.parametrize("batch_size", [5, 23])
def test_divergence_leaves_the_weights_from_the_start_of_the_epoch(make, batch_size):
    trainer = make(mlp(), max_iter=5, batch_size=batch_size, learning_rate=lambda epoch: 0.001 if epoch < 3 else 3e38)
    with pytest.raises(ob.ConvergenceError):
        trainer.fit(X * 3, Y * 30)
    assert_equal(
        trainer.get_state(),
        make(mlp(), batch_size=batch_size, learning_rate=constant_rate(0.001)).fit(X * 3, Y * 30).get_state(),
    )


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_ends_a_step_that_would_never_finish():
    endless = parse(
        """f (float[N, 4] X) => (float[N, 1] Y) {
            slow = Loop(trips, , X) <body = g (int64 i, bool on, float[N, 4] x) => (bool go, float[N, 4] y) {
                go = Identity(on)  y = Neg(x)
            }>
            Y = MatMul(slow, w)
        }""".replace("trips, ,", 'trips, "",'),
        trips=np.array(2**62),
        w=randn(4, 1),
    )
    trainer, main = forward_backward(endless), threading.get_ident()
    timer = threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT))
    hook = _events.add_hook(lambda event: event.name == "data" and hasattr(trainer, "n_iter_") and timer.start())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(X, Y)
    finally:
        hook.remove()
        signal.signal(signal.SIGINT, handler)
    assert_equal(trainer.get_state(), {"w": randn(4, 1)})


def test_events_cover_every_step_and_nothing_prints(capfd):
    events = []
    hook = _events.add_hook(events.append)
    try:
        forward_backward(mlp()).fit(X, Y, X_val=X, y_val=Y)
    finally:
        hook.remove()
    assert {event.name for event in events} == {"build", "bind", "data", "step", "validation"}
    steps = [step for e in events if e.name == "step" for step in range(e.step, e.step + e.count)]
    assert steps == list(range(15))
    assert capfd.readouterr() == ("", "")
    forward_backward(mlp(), verbose=1).fit(X, Y)
    assert "3/3" in capfd.readouterr().err


@pytest.mark.parametrize(
    "setting",
    [
        {"max_iter": 0},
        {"batch_size": 2.5},
        {"learning_rate": "adamm"},
        {"learning_rate": -1},
        {"learning_rate": ob.LearningRateAdam(beta_1=1)},
        {"learning_rate": lambda epoch: None},
        {"learning_loss": "hinge"},
        {"learning_penalty": 0.1},
        {"warm_start": "yes"},
        {"random_state": "seed"},
        {"gradients": "torch"},
        {"callbacks": [1]},
        {"checkpoint": "no/such/folder/file"},
    ],
)
def test_bad_settings_are_refused_by_fit(setting):
    trainer = forward_backward(mlp()).set_params(**setting)
    with pytest.raises(ob.InputError, match="must be"):
        trainer.fit(X, Y)


@pytest.mark.slow
def test_grid_search_over_a_pipeline_in_two_processes():
    pipeline = make_pipeline(StandardScaler(), clone(forward_backward(mlp(), max_iter=20)))
    key = "ortgradientforwardbackwardoptimizer__learning_rate__eta0"
    search = GridSearchCV(pipeline, {key: [1e-6, 0.1]}, cv=2, n_jobs=2, error_score="raise").fit(*regression(60))
    assert search.best_params_ == {key: 0.1}


@pytest.mark.slow
def test_training_imports_no_torch():
    code = (
        "import sys, onnxruntime; before = 'torch' in sys.modules;"  # onnxruntime-training imports it by itself
        "from tests.training.support import *; forward_backward(mlp()).fit(*regression());"
        "assert ('torch' in sys.modules) == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(HAS_CUDA, reason="CUDA is installed")
def test_cuda_without_the_provider_is_an_error():
    with pytest.raises(ob.ProviderError, match="CUDAExecutionProvider"):
        forward_backward(mlp(), device="cuda").fit(X, Y)


@pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
@both_trainers
@pytest.mark.parametrize("rate", ["SGD", "Adam"])
@pytest.mark.parametrize("streams", [False, True])
def test_cuda_agrees_with_the_cpu(make, rate, streams):
    from scipy import sparse

    data, weights = sparse.csr_matrix(X) if streams else X, np.linspace(0, 2, 23)
    cpu, gpu = (
        make(mlp(), device=device, learning_rate=rate, shuffle=True, random_state=0).fit(data, Y, weights, X, Y)
        for device in ("cpu", "cuda")
    )
    assert_close(gpu.get_state(), cpu.get_state(), 1e-4)
    np.testing.assert_allclose(gpu.validation_losses_, cpu.validation_losses_, rtol=1e-4)
    np.testing.assert_allclose(gpu.predict(X), cpu.predict(X), atol=1e-4)
