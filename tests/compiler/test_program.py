import torch

from compiled_lora.compiler.program import Call, Program


def test_an_abridged_program_makes_each_distinct_call_once():
    ran, calls = [], [Call("first", ["x"], ["h0"])]
    for index, window in enumerate([0, 0, 9, 0, 9]):
        calls.append(Call("attention", [f"h{index}", window], []))
        calls.append(Call("layer" if index < 4 else "last", [f"h{index}"], [f"h{index + 1}"]))
    names = ("first", "layer", "last")
    pieces = {name: lambda x, name=name: (ran.append(name) or x + 1,) for name in names}
    boundary_ops = {"attention": lambda _, window: ran.append(window)}
    program, inputs = Program(calls, pieces, boundary_ops), {"x": torch.zeros(1)}
    assert program(inputs, 1) == 6
    ran.clear()
    program.abridged()(inputs, 1)
    assert ran == ["first", 0, "layer", 0, 9, "last"]
