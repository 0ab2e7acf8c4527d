"""A table of weights and traces in which an update costs nothing for the entries that are not active.

Every trace decays by the same factor, and every weight moves by the same multiple of its trace. So two
running numbers stand for both (Wiering and Schmidhuber's fast Q(λ), 1998):

    z = scale · raw_trace        w = base + raw_trace · movement

`publish_weights` writes these out for Python to see. It leaves them as they are, so a result does not
depend on how often that happens.
"""

from typing import Any

import numpy as np
import torch

from rl_torch.backends.autograd.sparse import get_negligible_trace
from rl_torch.compiler.simd import SIMD_WIDTH, Pointer, broadcast, load, offset_pointer, round_to_dtype, store
from rl_torch.core.structs import FloatArray, Integer, Real, Struct

BASE, TRACE = 0, 1
NEARLY_ZERO = 1e-150  # the raw_trace of a live weight whose trace is 0; that of any other weight is exactly 0
# base + raw_trace·movement loses as many digits as scale has lost, and float64 has spare ones for float32.
SMALLEST_SCALE = {torch.float32: 1e-6, torch.float64: 1e-2}


class LazyWeights(Struct):
    """`pairs` holds (base, raw_trace) by feature and then by action, so that one load serves every action.

    The base of a weight with no trace is a copy of w, made when its feature is first read in an `epoch`.
    """

    scale, movement = Real(), Real()
    l1_norm = Real()  # Σ |raw_trace|
    live_count = Integer()  # the weights with a trace: `live` has their offsets in w, `live_pairs` in `pairs`
    epoch, n_actions, n_features = Integer(), Integer(), Integer()
    negligible, smallest_scale = Real(), Real()

    def __init__(self, w: torch.Tensor, z: torch.Tensor, remainders: Any) -> None:
        """`remainders` is empty, or keeps what rounding drops from each weight when its trace ends."""
        self.remainders = remainders
        self.n_actions, self.n_features = w.shape
        self.w, self.z = w.view(-1).numpy(), z.view(-1).numpy()
        self.pairs, self.sums = np.zeros(2 * len(self.w)), np.zeros(2 * self.n_actions + SIMD_WIDTH)
        self.live, self.live_pairs = np.zeros((2, len(self.w) + 1), np.int64)
        self.published = np.zeros(len(self.w), self.w.dtype)  # the live weights, as Python last saw them
        self.copy_epochs, self.epoch = np.zeros(self.n_features, np.int64), 1
        self.scale = 1.0
        self.negligible = get_negligible_trace(w.dtype)
        self.smallest_scale = SMALLEST_SCALE[w.dtype]

    def get_pair(self, feature: int, action: int) -> Pointer:
        return offset_pointer(self.pairs, 2 * (feature * self.n_actions + action))

    def get_live_pair(self, k: int) -> Pointer:
        return offset_pointer(self.pairs, self.live_pairs[np.uint64(k)])

    def copy_bases(self, active: Pointer, count: int) -> None:
        """Brings the bases of the `active` features up to date."""
        copy_epochs, epoch = offset_pointer(self.copy_epochs, 0), self.epoch
        for k in range(count):
            if copy_epochs[active[k]] != epoch:
                copy_epochs[active[k]] = epoch
                for action in range(self.n_actions):
                    pair = self.get_pair(active[k], action)
                    if pair[TRACE] == 0:
                        pair[BASE] = self.w[action * self.n_features + active[k]]

    def sum_weights(self, active: Pointer, count: int, values: FloatArray) -> None:
        """Each action's sum of the weights of the `active` features, rounded as the head itself would."""
        n, sums = 2 * self.n_actions, offset_pointer(self.sums, 0)
        for i in range(0, n, SIMD_WIDTH):
            vector = broadcast(0.0, sums)
            for k in range(count):
                vector += load(offset_pointer(self.pairs, active[k] * n), i, n)
            store(offset_pointer(sums, i), 0, SIMD_WIDTH, vector)
        for action in range(len(values)):
            value = sums[2 * action + BASE] + sums[2 * action + TRACE] * self.movement
            values[action] = round_to_dtype(value, self.w)

    def extend_traces(self, active: Pointer, count: int, action: int, kept: float, added: float) -> float:
        """z = kept·z + added at the `active` features. Returns the sum of their weights."""
        live, live_pairs = offset_pointer(self.live, 0), offset_pointer(self.live_pairs, 0)
        pairs, added = offset_pointer(self.pairs, 0), added / self.scale
        movement, l1_norm, live_count = self.movement, self.l1_norm, self.live_count
        row, stride, bases, raw_traces = action * self.n_features, 2 * self.n_actions, 0.0, 0.0
        for k in range(count):
            offset = active[k] * stride + 2 * action
            base, old = pairs[offset + BASE], pairs[offset + TRACE]
            raw_trace = kept * old + added
            raw_trace = raw_trace if raw_trace != 0 else NEARLY_ZERO
            live[live_count], live_pairs[live_count] = row + active[k], offset  # kept if new, with no branch
            live_count, l1_norm = live_count + (old == 0), l1_norm + (abs(raw_trace) - abs(old))
            pairs[offset + BASE], pairs[offset + TRACE] = base + (old - raw_trace) * movement, raw_trace
            bases, raw_traces = bases + base, raw_traces + old
        self.l1_norm, self.live_count = l1_norm, live_count
        return round_to_dtype(bases + raw_traces * movement, self.w)

    def add_to_weight(self, feature: int, action: int, amount: float) -> None:
        pair, i = self.get_pair(feature, action), action * self.n_features + feature
        if pair[TRACE] == 0:
            self.w[i] += amount
            pair[BASE] = self.w[i]
        else:
            pair[BASE] += amount

    def flush_updates(self, decay: float) -> None:
        """Does the deferred work, with a further decay, and drops the traces that no longer matter."""
        w, z = offset_pointer(self.w, 0), offset_pointer(self.z, 0)
        live, live_pairs = offset_pointer(self.live, 0), offset_pointer(self.live_pairs, 0)
        remainders, keeps_remainders = offset_pointer(self.remainders, 0), len(self.remainders) > 0
        scale, movement, kept, l1_norm = self.scale * decay, self.movement, 0, 0.0
        for k in range(self.live_count):
            i, pair = live[k], self.get_live_pair(k)
            weight, trace = pair[BASE] + pair[TRACE] * movement, pair[TRACE] * scale
            if abs(trace) > self.negligible:
                pair[BASE], pair[TRACE], live[kept], live_pairs[kept] = weight, trace, i, live_pairs[k]
                kept, l1_norm = kept + 1, l1_norm + abs(trace)
            else:
                w[i], z[i], pair[BASE], pair[TRACE] = weight, 0.0, round_to_dtype(weight, w), 0.0
                if keeps_remainders:
                    remainders[i] += weight - round_to_dtype(weight, w)
        self.scale, self.movement, self.live_count, self.l1_norm = 1.0, 0.0, kept, l1_norm

    def publish_weights(self) -> None:
        w, z, live = offset_pointer(self.w, 0), offset_pointer(self.z, 0), offset_pointer(self.live, 0)
        movement, scale, published = self.movement, self.scale, offset_pointer(self.published, 0)
        for k in range(self.live_count):
            pair = self.get_live_pair(k)
            weight, trace = pair[BASE] + pair[TRACE] * movement, pair[TRACE] * scale
            w[live[k]], z[live[k]], published[k] = weight, trace, weight

    def adopt_edits(self) -> None:
        """Takes over any weight that differs from what `publish_weights` wrote."""
        w, live, movement = offset_pointer(self.w, 0), offset_pointer(self.live, 0), self.movement
        published = offset_pointer(self.published, 0)
        self.epoch += 1
        for k in range(self.live_count):
            if w[live[k]] != published[k]:
                pair = self.get_live_pair(k)
                pair[BASE] = w[live[k]] - pair[TRACE] * movement

    def state_dict(self) -> dict[str, Any]:
        offsets = self.live_pairs[: self.live_count]
        return {
            "live": torch.tensor(self.live[: self.live_count]),
            "base": torch.tensor(self.pairs[offsets + BASE]),
            "share": torch.tensor(self.pairs[offsets + TRACE]),
            "numbers": [self.scale, self.movement, self.l1_norm],
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Continues from `state` if it describes the traces as they are, and otherwise from the traces."""
        live = np.flatnonzero(self.z)
        base, raw_trace = self.w[live], self.z[live]
        self.l1_norm = float(np.abs(raw_trace).sum())
        if state is not None:
            saved, saved_traces = state["live"].numpy(), state["share"].numpy()
            valid_offsets = np.unique(saved[(saved >= 0) & (saved < len(self.z))])
            is_valid = len(valid_offsets) == len(saved) and saved_traces.all()
            traces = (saved_traces * state["numbers"][0]).astype(self.z.dtype)
            if is_valid and np.array_equal(self.z[saved], traces) and np.count_nonzero(traces) == len(live):
                live, base, raw_trace = saved, state["base"].numpy(), saved_traces
                self.scale, self.movement, self.l1_norm = state["numbers"]
        actions, features = np.divmod(live, self.n_features)
        offsets, self.live_count = 2 * (features * self.n_actions + actions), len(live)
        self.live[: len(live)], self.live_pairs[: len(live)] = live, offsets
        self.pairs[offsets + BASE], self.pairs[offsets + TRACE] = base, raw_trace
        self.published[: len(live)] = base + raw_trace * self.movement
