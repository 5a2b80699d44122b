import dataclasses

import torch

from compiled_lora.adapters.adapter import Adapter, Placement, PoolLimits
from compiled_lora.runner.input_buffers import InputBuffers, StepShape
from compiled_lora.scheduler.limits import Limits
from compiled_lora.scheduler.plan import (
    Chunk,
    PlacedAdapter,
    Sample,
    StateRoute,
    StepPlan,
    placeholder,
)

LIMITS = Limits(
    256, 4, 512, 64, num_pages=9, pool=PoolLimits(max_step_tiles=8), num_speculative_tokens=1
)
PLAIN = Adapter(b"plain", 1, 2, None)
WITH_NORMS = Adapter(b"norms", 1, 1, None, replaced=frozenset({"norm.weight"}))


def test_every_field_of_a_step_with_a_decode_a_draft_and_a_prompt():
    plan = StepPlan(
        chunks=[
            Chunk([placeholder(2)], 65, pages=[3, 4]),
            Chunk([7, 8], 63, pages=[5, 6], tile_span=range(2), adapted_from=64),
            Chunk([9] * 130, 0, pages=[7, 8, 9], tile_span=range(2, 3)),
        ],
        samples=[Sample(row) for row in (0, 1, 2, 132)],
        adapters=[
            PlacedAdapter(Placement(PLAIN, 0), 0.5),
            PlacedAdapter(Placement(WITH_NORMS, 1), 1.0),
        ],
    )
    assert StepShape.of(plan) == (133, 3)
    inputs = InputBuffers(LIMITS, torch.empty(10, 6)).write(plan, StepShape(134, 4))
    assert {
        name: tensor.tolist()
        for name, tensor in inputs._asdict().items()
        if name not in ("pages", "inputs_embeds") and tensor.count_nonzero()
    } == {
        "token_ids": [-3, 7, 8, *[9] * 130, 0],
        "positions": [65, 63, 64, *range(130), 0],
        "sample_rows": [0, 1, 2, 132],
        "slot_mapping": [4 * 64 + 1, 5 * 64 + 63, 6 * 64, *range(7 * 64, 7 * 64 + 130), 0],
        "decodes": [[0, 1, 65, 0], [1, 1, 63, 2], [2, 1, 64, 2]],
        "prefills": [[3, 128, 0, 4], [131, 2, 128, 4]],
        "tile_spans": [[0, 0], [0, 0], [0, 2], *[[2, 3]] * 130, [0, 0]],
        "tile_scales": [0.5, 0.5, 1, 0],
        "norm_tiles": [0, 0, 0, *[3] * 130, 0],
    }
    assert inputs.previous_token_ids.tolist() == [0] * 8
    assert inputs.uses_inputs_embeds.tolist() == [0] * 134
    assert inputs.pages[:7, 0].tolist() == [3, 4, 5, 6, 7, 8, 9]
    assert inputs.inputs_embeds.shape == (134, 6)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in inputs)


def test_the_fields_for_layer_groups_and_for_recurrent_state():
    prompt = Chunk([9] * 70, 60, [3, 0, 4, 5, 6, 7], states=StateRoute(2, {128: 5, 130: 6}))
    decode = Chunk([7, 8], 0, [1, 2], states=StateRoute(0, {1: 3, 2: 4}), uses_long_rope=True)
    limits = dataclasses.replace(LIMITS, windows=(0, 20))
    buffers = InputBuffers(limits, torch.empty(10, 6), has_state=True)
    inputs = buffers.write(StepPlan([decode, prompt]), StepShape(73, 0))
    assert inputs.pages[:4].tolist() == [[1, 2], [3, 0], [4, 5], [6, 7]]
    assert inputs.slot_mapping[[1, 6, 71]].tolist() == [64 + 1, 4 * 64, 6 * 64 + 1]
    assert inputs.other_slot_mappings[[1, 6, 71], 0].tolist() == [2 * 64 + 1, 5 * 64, 7 * 64 + 1]
    assert inputs.prefills.tolist() == [[2, 70, 60, 1]]
    assert inputs.state_saves.tolist() == [3, 4, *[0] * 67, 5, 0, 6, 0]
    assert inputs.decode_runs.tolist() == [[0, 2, 0, 0, 0]]
    assert inputs.prefill_runs.tolist() == [[2, 70, 60, 2, 0]]
    assert inputs.blocks.tolist() == [0, 0, 0]
    assert inputs.uses_long_rope.tolist() == [1, 1, *[0] * 71]
