"""The offsets that the kernels spell out, against the layouts that their callers fill."""

import pytest

from compiled_lora.ops.layout import Run, Segment, TileColumn

columns = pytest.importorskip("compiled_lora.ops.kernels.columns")


@pytest.mark.parametrize("column", TileColumn, ids=lambda column: column.name)
def test_each_tile_column_has_its_offset(column):
    pointer_to = getattr(columns, f"{column.name.lower()}_column").fn
    assert pointer_to(100) == 100 + column


@pytest.mark.parametrize("record", [Segment, Run])
def test_a_record_is_read_as_it_was_written(monkeypatch, record):
    width = len(record._fields)
    memory = list(range(100, 100 + 3 * width))
    monkeypatch.setattr(columns.tl, "load", memory.__getitem__)
    load = getattr(columns, f"load_{record.__name__.lower()}").fn
    assert load(0, 2) == record(*memory[2 * width :])
