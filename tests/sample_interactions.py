"""A small interaction data set with two disjoint clusters of 20 items."""

import random

INTERACTION_HEADER = "user_id,item_id,rating,timestamp"


def generate_interactions():
    """Returns 10 rows for each of 60 users. Users 56 to 60 interact only at the latest time."""
    rng = random.Random(0)
    rows = []
    for user in range(1, 61):
        for item in rng.sample(range(1, 21), 10):
            rating = rng.randint(1, 5)
            timestamp = rng.randrange(900) if user < 56 else 950
            rows.append((user, user % 2 * 20 + item, rating, timestamp))
    return rows


INTERACTIONS = generate_interactions()
USERS = [(user, (18, 25, 35)[user % 3], "FM"[user % 2]) for user in range(1, 61)]


def write_rows(path, rows, separator=",", header=None):
    path.parent.mkdir(exist_ok=True)
    lines = [separator.join(map(str, row)) for row in rows]
    if header is not None:
        lines.insert(0, header)
    path.write_text("\n".join(lines) + "\n")
    return path


def write_sample_tables(directory):
    """Returns the paths of an interaction table and a user table."""
    return (
        write_rows(directory / "log.csv", INTERACTIONS, header=INTERACTION_HEADER),
        write_rows(directory / "users.csv", USERS, header="user_id,age,gender"),
    )
