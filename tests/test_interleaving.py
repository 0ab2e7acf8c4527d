"""Whatever Python does between two transitions, the engines make the same update on valid memory."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from multiprocessing.reduction import ForkingPickler

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from numpy.testing import assert_allclose
from support import (
    create_episodes,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
    step_through,
)
from torch import nn

import rl_torch as rl
from rl_torch.compiler.guards import guard, tensor_layout

pytestmark = pytest.mark.filterwarnings("ignore::rl_torch.RunWarning")
STEPS = [step for episode in create_episodes((9, 6, 8)) for step in episode]


def get_last_parameter(method):
    return list(method.head.parameters())[-1]


def send_to_another_process(value):
    """As `Queue.put` does, which moves each tensor into shared memory and frees the original."""
    pickle.loads(ForkingPickler.dumps(value))
    overwrite_freed_memory()


def overwrite_freed_memory():
    return [torch.full((size,), torch.nan, dtype=torch.float64) for size in (1, 16, 17, 34, 48, 192, 272) * 3]


def share_by_file_name(method):
    previous = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        send_to_another_process(method.head)
    finally:
        torch.multiprocessing.set_sharing_strategy(previous)


def assign_data(method, function):
    for parameter in method.head.parameters():
        parameter.data = function(parameter.data)


def replace_optimizer_state(method):
    for state in method.optimizer.state.values():
        for tensor in (value for value in state.values() if isinstance(value, torch.Tensor) and value.ndim):
            tensor.data = tensor.data * 0.5


def replace_parameters(method):
    method.head.load_state_dict({k: v.clone() for k, v in method.head.state_dict().items()}, assign=True)
    method.optimizer.param_groups[0]["params"] = list(method.head.parameters())
    method.optimizer.state.clear()


def toggle_membership(method):
    parameters, last = method.optimizer.param_groups[0]["params"], get_last_parameter(method)
    if all(parameter is not last for parameter in parameters):
        parameters.extend([last])
    elif len(parameters) > 1:
        parameters.pop()
        method.optimizer.state.pop(last, None)


def toggle_frozen(method):
    first, *others = method.head.parameters()
    first.requires_grad_(not (others and first.requires_grad))


def swap_tensors(method):
    parameter = get_last_parameter(method)
    torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() * 0.9))


def step_second_method(method):
    second = rl.TDLambda(
        method.head, create_sgd(method.head, 0.01), gamma=0.9, lam=0, engine=method.backend_selector.requested
    )
    step_through(second, STEPS[:1], control=True)


def step_optimizer(method):
    """With a loss of the user's own."""
    if not isinstance(method.optimizer, rl.optim.TraceOptimizer):
        method.head(torch.full((1, 2), 0.01, dtype=torch.float64)).sum().backward()
        method.optimizer.step()
        method.optimizer.zero_grad()


def register_temporary_hook(method):
    handle = method.head.register_forward_hook(lambda module, inputs, output: handle.remove() and None)


def run_in_thread(function):
    def run(method):
        (thread := threading.Thread(target=function, args=(method,))).start()
        thread.join()

    return run


OPERATIONS = {
    "share the head": lambda m: (m.head.share_memory(), overwrite_freed_memory()),
    "send the head": lambda m: send_to_another_process(m.head),
    "send the head by file name": share_by_file_name,
    "send the optimizer's state": lambda m: send_to_another_process(m.optimizer.state_dict()),
    "send the traces": lambda m: send_to_another_process(m.traces),
    "send from a thread": run_in_thread(
        lambda m: send_to_another_process([m.head, m.optimizer.state_dict()])
    ),
    "pickle": lambda m: pickle.dumps((m.head, m.optimizer.state_dict())),
    "copy": lambda m: copy.deepcopy(m.head),
    "move": lambda m: (assign_data(m, torch.clone), gc.collect(0), overwrite_freed_memory()),
    "flatten": lambda m: nn.utils.vector_to_parameters(
        torch.tensor(get_weights(m.head)), m.head.parameters()
    ),
    "swap": swap_tensors,
    "scale": lambda m: get_last_parameter(m).data.mul_(0.5),
    "edit through NumPy": lambda m: get_last_parameter(m).detach().numpy().__iadd__(0.01),
    "load the head": lambda m: m.head.load_state_dict(copy.deepcopy(m.head).state_dict()),
    "replace the parameters": replace_parameters,
    "freeze": toggle_frozen,
    "change the optimizer's parameters": toggle_membership,
    "load the optimizer": lambda m: m.optimizer.load_state_dict(copy.deepcopy(m.optimizer.state_dict())),
    "replace the optimizer's state": replace_optimizer_state,
    "clear the optimizer's state": lambda m: m.optimizer.state.clear(),
    "step the optimizer": step_optimizer,
    "lower lr": lambda m: m.optimizer.param_groups[0].update(lr=0.8 * m.optimizer.param_groups[0]["lr"]),
    "change lam": lambda m: setattr(m, "lam", 1.3 - m.lam),
    "change bootstrap": lambda m: setattr(m, "bootstrap", "max" if m.bootstrap == "sarsa" else "sarsa"),
    "halve the traces": lambda m: [trace.mul_(0.5) for trace in m.traces.values()],
    "switch the mode": lambda m: m.head.train(not m.head.training),
    "hook": register_temporary_hook,
    "reset": lambda m: m.reset(),
    "reload the method": lambda m: m.load_state_dict(m.state_dict()),
    "reload from a thread": run_in_thread(lambda m: (m.load_state_dict(m.state_dict()), m.engine)),
    "step": lambda m: step_through(m, STEPS[:1], control=True),
    "step a second method": step_second_method,
}
LEARNERS = {
    "tiles, SGD": (create_tile_head, lambda parameters: torch.optim.SGD(parameters, 0.02)),
    "tiles, ObGD": (create_tile_head, rl.optim.ObGD),
    "MLP, Adam": (
        lambda n: create_mlp_head(n, normalize=True),
        lambda parameters: torch.optim.Adam(parameters, eps=1e-3),
    ),
    "MLP, momentum": (create_mlp_head, lambda parameters: torch.optim.SGD(parameters, 1e-3, momentum=0.5)),
}


def create_method(learner, engine):
    create_head, create_optimizer = LEARNERS[learner]
    head = create_head(3)
    if isinstance(head, rl.LinearValue):  # equal weights would give ties, which rounding breaks either way
        nn.init.normal_(head.weight, std=0.1, generator=torch.Generator().manual_seed(0))
    return rl.TDLambda(head, create_optimizer(head.parameters()), gamma=0.9, lam=0.8, engine=engine)


class Calling(gym.Wrapper):
    def __init__(self, env, on_step=None, on_reset=None):
        super().__init__(env)
        self.on_step, self.on_reset = on_step or (lambda: None), on_reset or (lambda: None)

    def step(self, action):
        self.on_step()
        return self.env.step(action)

    def reset(self, **arguments):
        self.on_reset()
        return self.env.reset(**arguments)


def train_with(method, operation, caller):
    """Eight steps, in which `caller` performs `operation` on its second call."""
    env, calls = gym.make("MountainCar-v0", max_episode_steps=5), []
    options = {"policy": rl.Softmax(1.0)}  # which rounding cannot tip, as it can a tie

    def perform_operation(*arguments):
        calls.append(None)
        if len(calls) == 2:
            operation(method)
        return len(calls) % 3

    if caller == "callback":
        options |= {"callback": perform_operation, "every": 2}
    elif caller == "policy":
        options["policy"] = perform_operation
    else:
        env = Calling(env, **{f"on_{caller}": perform_operation})
    return rl.train(env, method, steps=8, seed=0, **options)


CALLERS = ["callback", "step", "reset", "policy"]


class Interleaving(RuleBasedStateMachine):
    @initialize(learner=st.sampled_from(list(LEARNERS)))
    def create(self, learner):
        self.methods = [create_method(learner, engine) for engine in ("auto", "autograd")]
        self.step(0)

    @rule(start=st.integers(0, len(STEPS) - 3))
    def step(self, start):
        for method in self.methods:
            step_through(method, STEPS[start : start + 3], control=True)

    @rule(name=st.sampled_from(list(OPERATIONS)))
    def operate(self, name):
        for method in self.methods:
            OPERATIONS[name](method)
        self.step(1)

    @rule(name=st.sampled_from(list(OPERATIONS)), caller=st.sampled_from(CALLERS))
    def train(self, name, caller):
        for method in self.methods:
            train_with(method, OPERATIONS[name], caller)

    @invariant()
    def check_engines_agree(self):
        assert_allclose(*(get_weights(method.head) for method in self.methods), atol=1e-8, equal_nan=False)


TestInterleaving = Interleaving.TestCase
TestInterleaving.settings = settings(
    max_examples=int(os.environ.get("RL_TORCH_EXAMPLE_COUNT", 30)), stateful_step_count=8
)


@pytest.mark.parametrize("learner", ["tiles, SGD", "MLP, Adam"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_in_a_wrapper_takes_effect_at_once(learner, name):
    methods = [create_method(learner, engine) for engine in ("auto", "autograd")]
    for method in methods:
        train_with(method, OPERATIONS[name], "step")
    assert_allclose(*(get_weights(method.head) for method in methods), atol=1e-10, equal_nan=False)
    assert methods[0].engine == "compiled" or name == "hook"


def test_a_scheduler_in_a_wrappers_reset(engine):
    """Each episode is one step with a reward of 1, so the error shrinks by 1 - lr."""
    method = rl.TDLambda(head := create_table_head(1), create_sgd(head, 0.5), gamma=1, lam=0, engine=engine)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(method.optimizer, 0.5)
    rl.train(Calling(OneStep(), on_reset=scheduler.step), method, episodes=3)
    assert head.weight.item() == pytest.approx(1 - (1 - 1 / 4) * (1 - 1 / 8) * (1 - 1 / 16))


class OneStep(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}


@pytest.mark.parametrize("is_same_method", [False, True])
def test_a_planning_update_in_a_wrappers_step(engine, is_same_method):
    method = rl.TDLambda(head := create_table_head(1), create_sgd(head, 0.5), gamma=1, lam=0, engine=engine)
    planner = (
        method if is_same_method else rl.TDLambda(head, create_sgd(head, 0.5), gamma=1, lam=0, engine=engine)
    )
    rl.train(Calling(OneStep(), lambda: planner.step(0, 9.0, 0, True)), method, episodes=2)
    assert head.weight.item() == ((((0 + 9) / 2 + 1) / 2 + 9) / 2 + 1) / 2


def test_a_rollback_in_a_callback_keeps_the_current_observation(engine):
    """With λ = 0 a method's state is its weights, so loading either must be the same."""
    results = []
    for part in ("method", "head"):
        method = rl.TDLambda(head := create_tile_head(), create_sgd(head), gamma=0.9, lam=0, engine=engine)
        step_through(method, STEPS[:3])
        saved = method if part == "method" else head
        state = copy.deepcopy(saved.state_dict())
        train_with_rollback = {"callback": lambda r, s=saved, x=state: r.steps == 3 and s.load_state_dict(x)}
        rl.train(gym.make("MountainCar-v0"), method, steps=6, every=3, seed=0, **train_with_rollback)
        results.append(get_weights(head))
    assert_allclose(*results, atol=1e-12)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_no_update_is_lost_while_another_thread_moves_the_head(is_wrapped):
    """As a queue's feeder thread does, after a callback has called `submit(function, head)`."""

    def train(send):
        method, threads = create_method("MLP, momentum", "compiled"), []

        def send_head():
            time.sleep(0.002)
            send_to_another_process(method.head)

        def callback(result):
            if send and not threads:
                threads.append(threading.Thread(target=send_head))
                threads[0].start()

        env = Calling(gym.make("MountainCar-v0")) if is_wrapped else gym.make("MountainCar-v0")
        rl.train(env, method, steps=3000 if is_wrapped else 30_000, seed=0, callback=callback, every=1000)
        for thread in threads:
            thread.join()
        return get_weights(method.head)

    assert_allclose(train(True), train(False), atol=1e-10)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_kernel_outlives_the_memory_of_its_tensors(is_shared):
    """It is called with no check before it. Large blocks are unmapped when freed, so a use would crash."""
    head = rl.LinearValue(rl.OneHot(2**22), initial_weight=1.0)
    method = rl.TDLambda(
        head.share_memory() if is_shared else head, create_sgd(head), gamma=1, lam=1, engine="compiled"
    )
    method.step(0, 0.0, 2**22 - 1, False)
    kernel = method._step_cache[1].process_transition
    share_by_file_name(method)
    send_to_another_process(method.traces)
    head.weight.data = torch.zeros(1)
    gc.collect()
    assert kernel(0.0, False, False, 0, -1, 1.0, 1.0, 1.0, False) == 0.0  # 0 + V(last) - V(0)


def test_a_parameter_that_is_sliced_or_transposed_keeps_its_address(engine):
    def learn_weights(copy_data):
        torch.manual_seed(0)
        head = nn.Sequential(
            nn.Linear(2, 2, bias=False), nn.Linear(2, 3, bias=False), nn.Linear(3, 1)
        ).double()
        step_through(
            method := rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0, engine="auto"), STEPS[:2]
        )
        head[0].weight.data = copy_data(head[0].weight.data.t())
        step_through(method, STEPS[:2])
        return get_weights(head)

    assert_allclose(learn_weights(lambda data: data), learn_weights(torch.Tensor.contiguous), atol=1e-12)


def test_a_function_that_is_patched_on_a_class_takes_effect(monkeypatch):
    method = rl.TDLambda(head := create_table_head(1), create_sgd(head, 1.0), gamma=1, lam=0)
    method.step(0, 1.0, 0, True)
    monkeypatch.setattr(rl.TDLambda, "target", lambda self, t: 5.0)
    method.step(0, 1.0, 0, True)
    assert head.weight.item() == 5.0


def test_an_assignment_in_specialized_bytecode_is_detected():
    def assign_value(layer, slope):
        layer.negative_slope = slope

    methods = [create_method("MLP, momentum", engine) for engine in ("compiled", "autograd")]
    for method in methods:
        step_through(method, STEPS[:2], control=True)
        for _ in range(5000):
            assign_value(method.head.layers[2], method.head.layers[2].negative_slope)
        step_through(method, STEPS[:2], control=True)
        assign_value(method.head.layers[2], 0.5)
        step_through(method, STEPS[:2], control=True)
    assert_allclose(*(get_weights(method.head) for method in methods), atol=1e-10)


def test_runs_in_threads_beside_a_thread_that_calls_its_own_module():
    methods = [create_method("MLP, momentum", "compiled") for _ in range(5)]
    is_done, failures, layer, inputs = threading.Event(), [], nn.Linear(2, 2), torch.ones(2)

    def record_failure(function, *arguments):
        try:
            function(*arguments)
        except Exception as error:
            failures.append(error)

    def train(method):
        def rebuild_backend(result):
            assign_data(method, torch.clone)

        rl.train(gym.make("MountainCar-v0"), method, steps=40, seed=0, callback=rebuild_backend, every=10)

    def call_layer():
        while not is_done.is_set():
            assert type(layer(inputs + torch.rand(2))) is torch.Tensor

    threads = [threading.Thread(target=record_failure, args=(train, method)) for method in methods[1:]]
    bystander = threading.Thread(target=record_failure, args=(call_layer,))
    train(methods[0])
    for thread in (bystander, *threads):
        thread.start()
    for thread in threads:
        thread.join()
    is_done.set()
    bystander.join()
    assert failures == []
    assert all(np.array_equal(get_weights(method.head), get_weights(methods[0].head)) for method in methods)


def test_auto_runs_on_autograd_where_the_jit_is_disabled():
    program = """
        import gymnasium, torch, rl_torch as rl
        head = rl.LinearValue(4)
        method = rl.TDLambda(head, torch.optim.SGD(head.parameters()), gamma=1, lam=0)
        print(rl.train(gymnasium.make("CartPole-v1"), method, steps=50).engine)"""
    command, variables = [sys.executable, "-c", textwrap.dedent(program)], {"NUMBA_DISABLE_JIT": "1"}
    assert subprocess.check_output(command, env=os.environ | variables, text=True) == "autograd\n"


@pytest.mark.parametrize("create_head", [create_tile_head, create_mlp_head])
def test_a_head_that_changes_its_output_count_is_rejected(engine, create_head):
    method = rl.TDLambda(head := create_head(3), create_sgd(head), gamma=0.9, lam=0.8, engine=engine)
    step_through(method, STEPS[:2], control=True)
    for parameter in list(head.parameters())[-2:]:
        parameter.data = parameter.data[:2]
    with pytest.raises(ValueError, match="now gives 2 values, but the method began with 3"):
        step_through(method, STEPS[:2], control=True)


def test_state_for_each_weight_is_not_indexed_by_a_larger_head(engine):
    method = rl.SwiftTD(head := create_tile_head(), create_sgd(head), gamma=0.9, engine=engine)
    step_through(method, STEPS[:2])
    larger = create_tile_head(hash_size=1000)
    head.features, head.weight = larger.features, larger.weight
    with pytest.raises(ValueError, match="now has 1000 weights, but SwiftTD began with 64"):
        step_through(method, STEPS[:2])


def test_a_true_online_method_rejects_momentum_that_is_set_later(engine):
    method = rl.TrueOnlineTDLambda(
        head := create_tile_head(), create_sgd(head), gamma=0.9, lam=0.8, engine=engine
    )
    step_through(method, STEPS[:2])
    method.optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ValueError, match="needs plain SGD"):
        step_through(method, STEPS[:2])


def test_the_layout_of_the_installed_torch_is_recognized():
    """If not, the guard is still right, but adds microseconds to each step."""
    assert tensor_layout.get_layout() is not None


@pytest.mark.parametrize("is_layout_known", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p, "data", p.data.clone()),
        lambda p: setattr(p, "data", p.data.t()),
        lambda p: setattr(p, "data", p.data[:2]),
        lambda p: setattr(p, "data", p.data[..., None]),
        lambda p: setattr(p, "data", p.data.as_strided((2, 2), (2, 1), 1)),
        lambda p: setattr(p, "data", p.data.float()),
        lambda p: p.requires_grad_(False),
        lambda p: torch.utils.swap_tensors(p, nn.Parameter(p.data)) or p.requires_grad_(False),
    ],
)
def test_each_change_to_a_tensor_makes_the_backend_stale(monkeypatch, is_layout_known, change):
    if not is_layout_known:
        monkeypatch.setattr(guard, "get_layout", lambda: None)
    step_through(method := create_method("MLP, momentum", "compiled"), STEPS[:1], control=True)
    backend, parameter = method.backend_selector.backend, next(method.head.parameters())
    version = parameter._version
    method.head.to("cpu")(torch.ones(1, 2)).sum().backward()
    assert not backend.is_stale() and parameter._version == version + 1
    change(parameter)
    assert backend.is_stale()
