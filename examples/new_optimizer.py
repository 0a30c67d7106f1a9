"""My new optimizer against the field. Run `python examples/new_optimizer.py`."""

import steepest
from steepest.optim import ElementwiseOptimizer
from steepest.optim.ops import average, sqrt, where


class Wary(ElementwiseOptimizer):
    """Adam that takes only part of its step wherever the gradient opposes the momentum."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, doubt=0.5, **options):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "doubt": doubt}, **options)

    @staticmethod
    def update(p, g, s, h):
        beta1, beta2 = h.betas
        s.m = average(s.m, g, beta1)
        s.v = average(s.v, g * g, beta2)
        step = s.m / (1 - beta1**s.step) / (sqrt(s.v / (1 - beta2**s.step)) + h.eps)
        return p - h.lr * step * where(s.m * g > 0, 1, 1 - h.doubt)


if __name__ == "__main__":
    # Every contender gets the same tuning budget. Wary spends its trials on two settings; the rate is always tuned.
    wary = steepest.Contender("wary", Wary, space={"doubt": [0.5, 1.0]})
    field = ["momentum", "adam", "nadam", "muon"]
    print(steepest.compare("digits", [wary, *field], baseline="adam"))
