"""The fits that test_distributed.py runs, alone and under torchrun: `distributed_fits.py <what> <folder>`."""

import atexit
import os
import pickle
import sys
from pathlib import Path

import numpy as np

import ortbridge as ob
from tests.training.support import forward_backward, mlp, regression, with_loss_output

X, Y = regression(21)  # so the last batch has one row, which leaves processes without any
LABELS, WEIGHTS = np.arange(21) % 3, np.linspace(0, 2, 21)
RANK, COUNT = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
SETTINGS = {"distributed": True, "shuffle": True, "random_state": 0, "learning_rate": ob.LearningRateAdam(0.02)}


def own_batches():
    """Each process's part of batches of 5. The last one belongs to the last process alone."""
    parts = [np.array_split(np.arange(start, start + 5), COUNT)[RANK] for start in range(0, 20, 5)]
    return [(X[rows], Y[rows], WEIGHTS[rows]) for rows in parts + [[20]] * (RANK == COUNT - 1)]


def results():
    penalty = ob.ElasticLearningPenalty(0.1, 0.1)
    trainers = {
        "arrays": forward_backward(mlp(), **SETTINGS, learning_penalty=penalty).fit(X, Y, X_val=X, y_val=Y),
        "classes": with_loss_output(mlp(3), "log", **SETTINGS, accumulate=2, class_weight={0: 3}).fit(
            X, LABELS, WEIGHTS
        ),
        "streams": forward_backward(mlp(), **SETTINGS, learning_penalty=penalty).fit(own_batches, X_val=own_batches),
        "stopping": forward_backward(
            mlp(), **SETTINGS, max_iter=9, early_stopping=True, callbacks=lambda t: RANK == 0 and t.n_iter_ == 4
        ).fit(X, Y),
    }
    return {name: (t.get_state(), t.train_losses_ + t.validation_losses_) for name, t in trainers.items()}


def refusals():
    def broken():
        yield from own_batches()[:2]
        yield (X[:2] * np.nan if RANK == 1 else X[:2]), Y[:2]

    errors = []
    for data in ((broken,), (X + RANK, Y)):
        try:
            forward_backward(mlp(), **SETTINGS).fit(*data)
        except ob.OrtBridgeError as error:
            errors.append(str(error))
    return errors


def restarted(folder=None):
    """On the first attempt, a process dies in the third epoch."""
    path = folder and folder / "fit.ckpt"
    if path and path.exists():
        return ob.OrtGradientForwardBackwardOptimizer.load(path).resume(X, Y).get_state()
    trainer = forward_backward(mlp(), **SETTINGS, max_iter=5, checkpoint=path)
    return trainer.set_params(callbacks=lambda t: RANK == 1 and t.n_iter_ == 2 and os._exit(9)).fit(X, Y).get_state()


def note_threads(path):
    path.write_text("".join(name.read_text() for name in Path("/proc/self/task").glob("*/comm")))


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    atexit.register(note_threads, folder / f"{RANK}.threads")  # before the fits' own handlers, so it runs after them
    found = restarted(folder) if sys.argv[1] == "restart" else (refusals(), results())
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(found))
