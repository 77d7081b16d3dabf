"""`tar-ext demo`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tar_ext.cli.shared import DeviceOption, JsonOption, choose_device, print_json
from tar_ext.formatting import format_table

NUM_SEEDS = 2


def demo(
    device: DeviceOption = "auto",
    out: Annotated[Path, Option(help="The PNG file to write.")] = Path("runs", "demo.png"),
    as_json: JsonOption = False,
) -> None:
    """Train ERM, the paper's TAR and diffusion on a generated graph with a minority region."""
    print("training 3 methods on a generated graph of 6,000 nodes", file=sys.stderr)
    from tar_ext.experiments.demo import REGIONS, create_demo_figure, train_demo_methods
    from tar_ext.experiments.plots import save_figure

    results = train_demo_methods(NUM_SEEDS, choose_device(device))
    print("wrote", save_figure(create_demo_figure(results), out.expanduser()), file=sys.stderr)
    if as_json:
        summaries = {name: result.to_json()["summary"] for name, result in results.items()}
        print_json(
            {
                name: summary["scores"] | summary["test_environments"]
                for name, summary in summaries.items()
            }
        )
        return

    rows = []
    for name, result in results.items():
        region_scores = result.summarize()["test_environments"]
        rows.append([name, *(region_scores[region].format_percent() for region in REGIONS)])
    print(
        "A strong feature has the opposite meaning in a connected tenth of the graph.\n"
        "No method is told where that region is.\n"
        f"Test accuracy in %, mean ± standard deviation over {NUM_SEEDS} seeds:\n"
    )
    print(format_table(["method", "majority region", "minority region"], rows))
    print(
        "\nDiffusion trades accuracy in the majority for accuracy in the minority. This graph is\n"
        "built to show that effect; docs/diffusion.md has real graphs and other methods."
    )
