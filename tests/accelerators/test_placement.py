"""What is on the host follows what is on an accelerator."""

import numpy as np
import pytest
import torch

import dualutils as du
from support.gpu import costs, record

LOGITS, LABELS = [[0.1, 0.9], [0.8, 0.2], [0.3, 0.7]], [1, 1, 0]


def test_cpu_labels_and_masks_move_to_the_logits(gpu):
    mask = torch.tensor([True, True, False])
    logits = torch.tensor(LOGITS, device=gpu)
    accuracy = du.metrics.topk_accuracy(logits, torch.tensor(LABELS), mask=mask)
    assert (accuracy.device, accuracy.item()) == (gpu, 0.5)


def test_the_accelerator_leads_whichever_argument_is_on_it(gpu):
    logits = torch.tensor(LOGITS, requires_grad=True)
    loss = du.imbalance.weighted_loss(logits[:, 0], torch.zeros(3, device=gpu))
    loss.backward()
    assert loss.device == gpu
    assert logits.grad[:, 0].tolist() == pytest.approx([1 / 3] * 3)


def test_a_state_on_the_cpu_moves_on_its_first_step(gpu):
    du.set_backend("torch")
    curriculum = du.curriculum.DataParameters(num_instances=3, instance_lr=0.1)
    logits = torch.tensor(LOGITS, device=gpu)
    batch = torch.tensor(LABELS), torch.arange(3)
    _, state = curriculum.step(curriculum.init(), logits, *batch, batch_size=torch.tensor(3))
    assert state.log_instance.device == gpu
    assert du.testing.compare(state, curriculum.step(curriculum.init(), logits.cpu(), *batch)[1])


def test_a_tensor_without_values_does_not_follow(gpu):
    with pytest.raises(ValueError, match="labels is on meta"):
        du.metrics.topk_accuracy(
            torch.tensor(LOGITS, device=gpu), torch.tensor(LABELS, device="meta")
        )


@pytest.mark.parametrize("rate", [2, 0.5, np.float32(0.5), np.array(0.5)])
def test_a_scalar_is_not_uploaded(gpu, rate):
    x = torch.ones(2, device=gpu, requires_grad=True)
    assert costs(lambda: du.scale_gradient(x, rate).sum().backward()).uploads == []
    assert x.grad.tolist() == [2 * rate] * 2


@pytest.mark.parametrize("values", [[1.0], np.ones(1), torch.ones(1, dtype=torch.float64)])
def test_asarray_casts_before_it_moves(gpu, values):
    like = torch.zeros(1, device=gpu)
    with record() as found:
        result = du.asarray(values, like=like, dtype="float16")
    assert (result.device, result.dtype) == (gpu, torch.float16)
    assert found.launches == []
