"""Writes the synthetic tables of docs/tutorial.md to the working directory.

Each customer has one of three plans, and mostly calls customers of the same city and plan. The
plan is known from a survey that mainly reached the north, and from a uniform audit.
"""

from pathlib import Path

import numpy as np
import polars as pl

NUM_CUSTOMERS = 1500
NUM_LATER_CUSTOMERS = 300
CALLS_PER_CUSTOMER = 3
RANDOM_CALL_FRACTION = 0.15
CITIES = np.array(["north", "east", "south"])
SURVEY_RATES = np.array([0.3, 0.05, 0.03])
PLANS = np.array(["basic", "family", "business"])
# One row per city.
PLAN_PROBABILITIES = np.array([[0.6, 0.3, 0.1], [0.4, 0.35, 0.25], [0.35, 0.25, 0.4]])


def generate_tables(rng: np.random.Generator) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns all customers and their calls. A caller joined later than the callee."""
    count = NUM_CUSTOMERS + NUM_LATER_CUSTOMERS
    city = rng.integers(len(CITIES), size=count)
    plan = rng.multinomial(1, PLAN_PROBABILITIES[city]).argmax(axis=1)
    split = rng.choice(["val", "test", ""], size=count, p=[0.15, 0.3, 0.55]).astype("U5")
    split[(split == "") & (rng.random(count) < SURVEY_RATES[city] / 0.55)] = "train"
    ids = np.array([f"c{index:04}" for index in range(count)])
    customers = pl.DataFrame(
        {
            "id": ids,
            "plan": np.where(split == "", "", PLANS[plan]),
            "split": split,
            "city": CITIES[city],
            "spend": rng.normal(40 + 8 * plan + 5 * city, 12).round(2),
            "age": rng.normal(38 + 7 * (plan == 1), 10).clip(18).round().astype(int),
            "device": np.where(rng.random(count) < 0.2 + 0.15 * plan, "laptop", "phone"),
        }
    )

    calls = set()
    group = city * len(PLANS) + plan
    for caller in range(1, count):
        peers = np.flatnonzero(group[:caller] == group[caller])
        for _ in range(CALLS_PER_CUSTOMER):
            is_random = len(peers) == 0 or rng.random() < RANDOM_CALL_FRACTION
            calls.add((caller, rng.integers(caller) if is_random else rng.choice(peers)))
    callers, callees = np.array(sorted(calls)).T
    return customers, pl.DataFrame({"source": ids[callers], "target": ids[callees]})


def main() -> None:
    customers, calls = generate_tables(np.random.default_rng(0))
    first_later_id = customers["id"][NUM_CUSTOMERS]
    tables = {
        "customers.csv": customers.head(NUM_CUSTOMERS),
        "calls.csv": calls.filter(pl.col("source") < first_later_id),
        "customers_june.csv": customers.drop("plan", "split"),
        "calls_june.csv": calls,
    }
    for name, table in tables.items():
        with Path(name).open("xb") as file:  # never replaces a user's file
            table.write_csv(file, quote_style="never")
        print(f"wrote {len(table):,} rows to {name}")


if __name__ == "__main__":
    main()
