"""The flat public API: everything that `rl_torch.NAME` gives."""

from rl_torch import optim
from rl_torch.analysis import exact
from rl_torch.analysis.incremental import IncrementalMean
from rl_torch.analysis.returns import discounted_returns, lambda_returns, n_step_returns
from rl_torch.analysis.rollouts import sample_values
from rl_torch.core.errors import CheckpointError, CompileError, DivergenceError, EnvError, RunWarning
from rl_torch.core.ops import Ops
from rl_torch.envs.table import TabularEnv, TransitionTable
from rl_torch.experiments.loading import load
from rl_torch.experiments.reports.report import report
from rl_torch.experiments.sweeps.sweep import sweep
from rl_torch.features import (
    RBF,
    Concatenate,
    Features,
    Fourier,
    OneHot,
    Polynomial,
    Raw,
    StateAggregation,
    TileCoding,
)
from rl_torch.heads import ConvValue, LinearValue, MLPValue, PolynomialValue, ValueHead
from rl_torch.methods import (
    LSTD,
    QRC,
    TDC,
    TDRC,
    DifferentialNStepTD,
    DifferentialTDLambda,
    EmphaticTDLambda,
    GradientMC,
    LambdaReturn,
    Method,
    NStepTD,
    SwiftTD,
    TDLambda,
    Transition,
    TrueOnlineTDLambda,
    TruncatedLambdaReturn,
    Window,
)
from rl_torch.policies import EpsilonGreedy, FixedPolicy, LinearSchedule, Policy, Softmax, Uniform
from rl_torch.runtime.evaluation import evaluate
from rl_torch.runtime.recording.recorder import Logging
from rl_torch.runtime.result import Result
from rl_torch.runtime.train import train

__all__ = [
    "LSTD",
    "QRC",
    "RBF",
    "TDC",
    "TDRC",
    "CheckpointError",
    "CompileError",
    "Concatenate",
    "ConvValue",
    "DifferentialNStepTD",
    "DifferentialTDLambda",
    "DivergenceError",
    "EmphaticTDLambda",
    "EnvError",
    "EpsilonGreedy",
    "Features",
    "FixedPolicy",
    "Fourier",
    "GradientMC",
    "IncrementalMean",
    "LambdaReturn",
    "LinearSchedule",
    "LinearValue",
    "Logging",
    "MLPValue",
    "Method",
    "NStepTD",
    "OneHot",
    "Ops",
    "Policy",
    "Polynomial",
    "PolynomialValue",
    "Raw",
    "Result",
    "RunWarning",
    "Softmax",
    "StateAggregation",
    "SwiftTD",
    "TDLambda",
    "TabularEnv",
    "TileCoding",
    "Transition",
    "TransitionTable",
    "TrueOnlineTDLambda",
    "TruncatedLambdaReturn",
    "Uniform",
    "ValueHead",
    "Window",
    "discounted_returns",
    "evaluate",
    "exact",
    "lambda_returns",
    "load",
    "n_step_returns",
    "optim",
    "report",
    "sample_values",
    "sweep",
    "train",
]
