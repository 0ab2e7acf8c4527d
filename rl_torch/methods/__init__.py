"""Methods: the target of each update, and how it is assigned to earlier estimates."""

from rl_torch.core.transition import Transition as Transition
from rl_torch.methods.base import Method as Method
from rl_torch.methods.differential import DifferentialNStepTD as DifferentialNStepTD
from rl_torch.methods.differential import DifferentialTDLambda as DifferentialTDLambda
from rl_torch.methods.emphatic import EmphaticTDLambda as EmphaticTDLambda
from rl_torch.methods.gradient_mc import GradientMC as GradientMC
from rl_torch.methods.lambda_return import LambdaReturn as LambdaReturn
from rl_torch.methods.lambda_return import TruncatedLambdaReturn as TruncatedLambdaReturn
from rl_torch.methods.lstd import LSTD as LSTD
from rl_torch.methods.n_step import NStepTD as NStepTD
from rl_torch.methods.swift_td import SwiftTD as SwiftTD
from rl_torch.methods.td_lambda import TDLambda as TDLambda
from rl_torch.methods.tdrc import QRC as QRC
from rl_torch.methods.tdrc import TDC as TDC
from rl_torch.methods.tdrc import TDRC as TDRC
from rl_torch.methods.true_online import TrueOnlineTDLambda as TrueOnlineTDLambda
from rl_torch.methods.window import Window as Window
