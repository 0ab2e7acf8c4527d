"""The exceptions that are particular to this package."""


class DivergenceError(ArithmeticError):
    """An estimate is not finite, or is far beyond what the rewards can explain."""


class CompileError(ValueError):
    """The compiled engine cannot run this head, method or optimizer."""


class EnvError(ValueError):
    """The environment raised, or returned something that cannot be learned from."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, too new, or belongs to another set-up."""


class RunWarning(UserWarning):
    """A run ended or resumed in a way that its user should know about."""
