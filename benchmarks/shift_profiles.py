"""Records the profile of each real graph in shift_study.py, for `tar-ext diagnose`.

    python benchmarks/shift_profiles.py

The command matches a user's task with the study's settings by these profiles. Run this script
after changing a setting or the homophily estimate.
"""

import json
from dataclasses import asdict
from typing import Any

from shift_study import SEEDS, SETTINGS, Setting, load_task
from tar_ext.experiments import hide_test_nodes
from tar_ext.experiments.diagnosis import compute_profile
from tar_ext.experiments.diagnosis.evidence import PROFILES_FILE_NAME, RESULTS_DIRECTORY


def compute_setting_profiles(setting: Setting) -> list[dict[str, Any]]:
    """Returns the profiles of the first seed's split, with and without the test nodes."""
    task = load_task(setting, SEEDS[0])
    return [
        {"setting": setting.name} | asdict(compute_profile(variant))
        for variant in (task, hide_test_nodes(task))
    ]


def main() -> None:
    profiles = []
    for setting in SETTINGS.values():
        if setting.group != "controlled":
            profiles += compute_setting_profiles(setting)
    lines = ",\n".join(json.dumps(profile) for profile in profiles)
    (RESULTS_DIRECTORY / PROFILES_FILE_NAME).write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
