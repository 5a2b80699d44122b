"""Draw docs/decode.svg from the Llama 8B table in docs/performance.md.

python -m tools.plot
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {"compiled_lora, with adapters": "#1565c0", "vLLM, with adapters": "#ef6c00"}
SERIES["vLLM, LoRA off"] = "#bdbdbd"


def main() -> None:
    table = (DOCS / "performance.md").read_text().partition("## Llama 8B")[2].partition("##")[0]
    rows = re.findall(r"\| decode b(\d+) a([1-9]\d*) \|" + r" ([\d.]+)†? \|" * len(SERIES), table)
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "compiled_lora"}
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for index, (label, colour) in enumerate(SERIES.items()):
        places = [column + (index - 1) * 0.28 for column in range(len(rows))]
        bars = axes.bar(
            places, [float(row[2 + index]) for row in rows], 0.27, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(
        range(len(rows)), [f"{requests} / {adapters}" for requests, adapters, *_ in rows]
    )
    axes.set(xlabel="requests / adapters", ylabel="ms a decode step", title="Llama 8B on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "decode.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
