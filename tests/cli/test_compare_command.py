import json
import re
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
CUSTOM_METHOD_SOURCE = """
from dataclasses import dataclass

from tar_ext.methods import ERM, tunable


@dataclass
class Power(ERM):
    power: int = tunable(2, (1, 2))

    def losses(self, model, batch):
        yield batch.shares() @ batch.node_losses(model) ** self.power
"""


def test_compare_tunes_custom_method_and_resumes(run_cli, tmp_path):
    (tmp_path / "custom_method.py").write_text(CUSTOM_METHOD_SOURCE)
    arguments = (
        "compare --dataset cbas --method custom_method:Power --method stable --model gcn "
        "--hidden 8 --epochs 3 --trials 2 --seeds 2 --lr 0.02 --out output"
    )

    assert "Timed out before finishing erm, power" in run_cli(f"{arguments} --minutes 0")
    output = run_cli(arguments)
    assert re.search(r"\| power .* [+-]\d+\.\d ± ", output)
    assert "Skipped stable" in output

    report = json.loads(run_cli(f"{arguments} --json"))
    trial_keys = {frozenset(trial) for trial in report["methods"]["power"]["trials"]}
    assert trial_keys == {frozenset({"weight_decay", "power", "score"})}  # --lr is not tuned
    assert (tmp_path / f"output/{report['name']}.png").read_bytes().startswith(b"\x89PNG")

    run_cli(f"{arguments} --seeds 1")
    assert len(list(tmp_path.glob("output/comparison-*.json"))) == 2


def test_compare_uses_default_methods_and_directory(run_cli, tmp_path):
    (tmp_path / "interactions.csv").write_bytes((FIXTURES / "interactions.csv").read_bytes())
    arguments = "compare --interactions interactions.csv --epochs 2 --hidden 4 --trials 2 --seeds 2"
    report = json.loads(run_cli(f"{arguments} --json"))
    assert list(report["methods"]) == ["erm", "stable"]
    assert (tmp_path / "runs/compare-interactions-group" / f"{report['name']}.json").exists()
