"""pi0.5's fused path gives what its blocks do, and suits a compiler and a CUDA graph."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.fused import distance, inferring, plain_and_fused, prompted, speaking_pipeline
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from robomill.config.diffusion import SamplingConfig
from robomill.models.vla.fused import _fp32_product

SAMPLING = SamplingConfig(steps=3)


@pytest.mark.parametrize("speaks", [False, True])
def test_the_actions_are_those_of_the_blocks(speaks):
    plain, fused, batch = plain_and_fused(speaks=speaks)
    noise = torch.randn(8, 2, 4, 5)
    with inferring():
        for sampling in (SAMPLING, SamplingConfig(steps=4, solver="two_step"), SAMPLING):
            expected = plain.sample(batch, noise, sampling)
            assert distance(fused.sample(batch, noise, sampling), expected) < 1e-5


def test_in_bf16_it_is_as_near_to_fp32_as_the_blocks_are():
    plain, fused, batch = plain_and_fused(bf16=True)
    with inferring():
        exact = plain.predict(batch, SAMPLING)["actions"]
    with inferring(bf16=True):
        errors = [distance(m.predict(batch, SAMPLING)["actions"], exact) for m in (plain, fused)]
    assert 0 < errors[1] < 1.5 * errors[0]


def test_it_writes_what_the_blocks_do_up_to_the_caches_last_slot():
    plain, fused, batch = plain_and_fused()
    asked, most = prompted(batch, *range(2, 10)), 64 - 8 - 9
    with inferring():
        expected = plain.write(asked, -1, most)
        assert len(expected.unique()) > 3
        assert torch.equal(fused.write(asked, -1, most), expected)
        end = int(expected[0, 1])
        assert torch.equal(fused.write(asked, end, 5), plain.write(asked, end, 5))


def test_the_weights_keep_their_values_and_are_held_once():
    plain, fused, _ = plain_and_fused()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=0, rtol=0)
    block, layer = fused.expert.blocks[0], fused._fused._expert_layers[0]
    assert block.up_proj.weight.untyped_storage().data_ptr() == layer.gate_up.data_ptr()


@pytest.mark.parametrize(
    ("capability", "operands"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)]
)
def test_a_gpu_is_asked_only_for_a_product_that_it_has(capability, operands, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    bmm, dtypes = torch.bmm, []
    monkeypatch.setattr(
        torch, "bmm", lambda a, b, **keys: dtypes.append(a.dtype) or bmm(a, b, **keys)
    )
    with FakeTensorMode():
        matrices = torch.empty(1, 8, 8, dtype=torch.bfloat16, device="cuda")
        assert _fp32_product(matrices, matrices).dtype == torch.float32
    assert dtypes[0] == operands


class Traces:
    """Replays what a function did at its first call with those keys, as a CUDA graph does.

    Tracing raises where a value is read on the host.
    """

    def __init__(self):
        self.graphs = {}

    def __call__(self, function, batch):
        if (keys := tuple(batch)) not in self.graphs:
            function({key: values.clone() for key, values in batch.items()})
            self.graphs[keys] = make_fx(lambda own: function(own))(batch)
            assert "lift_fresh" not in self.graphs[keys].code  # a copy from the host
        return self.graphs[keys]({key: values.clone() for key, values in batch.items()})


@pytest.mark.slow
def test_recorded_graphs_act_and_write_for_other_observations():
    plain, fused, batch = plain_and_fused()
    fused.replay = replay = Traces()
    with inferring():
        for lengths in [(3, 9), (7, 2)]:
            asked = prompted({key: all_[lengths[0] - 1 :] for key, all_ in batch.items()}, *lengths)
            found = replay(partial(fused.predict, sampling=SAMPLING), asked)["actions"]
            assert distance(found, plain.predict(asked, SAMPLING)["actions"]) < 1e-5
            assert torch.equal(fused.write(asked, -1, 6), plain.write(asked, -1, 6))
    assert len(replay.graphs) == 3


@pytest.mark.slow
def test_no_length_of_prompt_compiles_it_again():
    (plain, fused, batch), graphs = plain_and_fused(), []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    with torch._dynamo.config.patch(recompile_limit=64), inferring():
        fused.speed_up(partial(torch.compile, backend=backend, fullgraph=True, dynamic=False))
        counts = []
        for length in (32, 64, 224):
            asked = prompted(batch, length - 5, width=length)
            found, expected = (m.predict(asked, SAMPLING)["actions"] for m in (fused, plain))
            assert distance(found, expected) < 1e-5
            assert torch.equal(fused.write(asked, -1, 3), plain.write(asked, -1, 3))
            counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_a_warm_up_records_each_length_of_prompt_and_leaves_no_padding(tmp_path):
    (pipeline, batch), lengths = speaking_pipeline(tmp_path), []

    def replay(function, inputs):
        lengths.append(inputs["tokens"].shape[1])
        return function(inputs)

    pipeline._replays = SimpleNamespace(call=replay)
    predict = partial(pipeline, batch, [{"task": "go home"}])
    pipeline.warm_up(predict)
    predict()
    assert lengths == [96, 64, 32, 32]
