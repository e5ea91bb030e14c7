"""torch's recurrent layers, one step at a time: their fused kernels hide the products."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

State = tuple[Tensor, ...]


def summed_biases(model: nn.Module) -> dict[str, tuple[str, int]]:
    """For each recurrent bias, the other one, and for how many rows only their sum matters."""
    twins = {}
    for prefix, module in model.named_modules():
        if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
            for name, bias in module.named_parameters(prefix, recurse=False):
                start, found, end = name.rpartition("bias_ih")
                if found:
                    is_gru = isinstance(module, (nn.GRU, nn.GRUCell))
                    rows = 2 * module.hidden_size if is_gru else len(bias)
                    other = f"{start}bias_hh{end}"
                    twins[name], twins[other] = (other, rows), (name, rows)
    return twins


def unroll(rnn: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """What `rnn.forward` returns in evaluation mode."""
    x, initial = input, hx
    if not isinstance(x, Tensor):
        raise TypeError("a PackedSequence cannot be matched; pass a padded tensor in torch_call")
    is_lstm, directions = rnn.mode == "LSTM", ["", "_reverse"][: 1 + rnn.bidirectional]
    time_axis = int(rnn.batch_first and x.ndim == 3)
    sizes = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + is_lstm]
    steps, finals = list(x.unbind(time_axis)), list[State]()
    for layer in range(rnn.num_layers):
        outputs = []
        for direction in directions:
            if initial is None:
                state = tuple(x.new_zeros(*steps[0].shape[:-1], size) for size in sizes)
            else:
                state = tuple(part[len(finals)] for part in (initial if is_lstm else [initial]))
            hidden = []
            for step in steps[:: -1 if direction else 1]:
                state = _step(rnn, f"l{layer}{direction}", step, state)
                hidden.append(state[0])
            outputs.append(hidden[:: -1 if direction else 1])
            finals.append(state)
        steps = [torch.cat(parts, -1) for parts in zip(*outputs, strict=True)]
    final = tuple(torch.stack(parts) for parts in zip(*finals, strict=True))
    return torch.stack(steps, time_axis), final if is_lstm else final[0]


def _step(rnn: nn.RNNBase, suffix: str, x: Tensor, state: State) -> State:
    def linear(x: Tensor, kind: str) -> Tensor:
        weight = getattr(rnn, f"weight_{kind}_{suffix}")
        return F.linear(x.contiguous(), weight, getattr(rnn, f"bias_{kind}_{suffix}", None))

    from_input, from_hidden = linear(x, "ih"), linear(state[0], "hh")
    if rnn.mode == "LSTM":
        i, f, g, o = (from_input + from_hidden).chunk(4, -1)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        return linear(hidden, "hr") if rnn.proj_size else hidden, cell
    if rnn.mode == "GRU":
        (r, z, n), (hr, hz, hn) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        update, new = (z + hz).sigmoid(), (n + (r + hr).sigmoid() * hn).tanh()
        return ((1 - update) * new + update * state[0],)
    return ((torch.tanh if rnn.mode == "RNN_TANH" else torch.relu)(from_input + from_hidden),)
