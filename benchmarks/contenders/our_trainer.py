"""ortbridge's trainer. Every call makes a new one, which reuses the steps that earlier ones built."""

from ortbridge import LearningRateAdam, LearningRateSGD, OrtGradientForwardBackwardOptimizer

from ..agreement import fit_result
from . import Contender


def fit(workload, case, settings):
    rule = {"sgd": LearningRateSGD, "adam": LearningRateAdam}[workload.solver]

    def call():
        return OrtGradientForwardBackwardOptimizer(
            case.model,
            learning_rate=rule(workload.rate, learning_rate="constant"),
            max_iter=workload.epochs,
            batch_size=workload.batch,
            shuffle=False,
            device=settings.device,
            gradients=settings.gradients,
        ).fit(case.X, case.y)

    def result(trainer):
        state = trainer.get_state()
        return fit_result(trainer.train_losses_, [state[name] for name in case.start])

    return Contender(call, result)
