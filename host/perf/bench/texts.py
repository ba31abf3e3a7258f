"""Prompts of real text, for speculative decoding, which random tokens cannot show."""

CODE = '''\
import csv
from collections import defaultdict


def read_loans(path):
    """Return the loans in a CSV file, as a list of dicts."""
    with open(path, newline="") as f:
        return [row for row in csv.DictReader(f) if row["member"]]


def overdue(loans, today):
    """Group the titles of the books that are late by member."""
    late = defaultdict(list)
    for loan in loans:
        if not loan["returned"] and loan["due"] < today:
            late[loan["member"]].append(loan["title"])
    return late


def report(path, today):
    late = overdue(read_loans(path), today)
    for member, titles in sorted(late.items()):
        print(member, "owes", len(titles), "books:", ", ".join(titles))
'''

NOTICE = """\
Dear residents,

The water in Linden House will be turned off on Tuesday from nine in the morning until about \
three in the afternoon, while plumbers replace the main valve in the basement. Please fill a few \
bottles the evening before, and do not start a washing machine or a dishwasher that morning.

When the water comes back, it may look brown for a minute or two. Let the cold tap run until it \
is clear. If it is still cloudy on Wednesday, or if you find a leak, call the caretaker, whose \
number is on the board in the entrance hall.

The lift will keep working, but the bicycle room will be locked all day.
"""

FERRY = """\
The ferry to Sandholm leaves the north pier at a quarter past every hour from May to September, \
and only at 8:15 and 16:15 during the rest of the year. The crossing takes forty minutes. \
Passengers with bicycles must board through the rear gate at least ten minutes before departure. \
Dogs travel free if they are kept on a lead and stay on the lower deck. Cars are not carried, \
except for those of the island's residents. When the wind is stronger than force seven, all \
sailings are cancelled, and tickets can be used on any other day or refunded at the harbour office.
"""

STARTER = """\
A sourdough starter is a mixture of flour and water in which wild yeasts and lactic acid bacteria \
live. The yeasts produce the carbon dioxide that makes the dough rise, while the bacteria produce \
the acids that give the bread its sour taste and keep mould away. A starter that is kept at room \
temperature must be fed with equal weights of flour and water every day. In a refrigerator, one \
feeding a week is enough. It is ready for baking when it doubles in volume within six hours of a \
feeding. A grey liquid on top only means that it is hungry, but pink or orange streaks mean that \
it has spoiled and must be thrown away.
"""

EDITING = [
    f"```python\n{CODE}```\n\nRename the function `overdue` to `late_titles`. Give the whole file.",
    f"{NOTICE}\nCopy this letter, but change Tuesday to Thursday and Wednesday to Friday.",
]
PASSAGES = [
    f"{FERRY}\nAnswer from the passage: what are the rules for bicycles, dogs and cars, and what "
    "happens in a strong wind?",
    f"{STARTER}\nAnswer from the passage: what do the yeasts and the bacteria do, how often must a "
    "starter be fed, and how can I tell that it is ready or has spoiled?",
]
CHAT = [
    "I have just moved to a new city and know nobody. How could I make some friends?",
    "Why is the sky blue at noon but red at sunset?",
]
