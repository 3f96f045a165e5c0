"""Writes prompts to try training with: train.jsonl, and held_out.jsonl on other subjects.

They are made from templates. A head for real use should learn from your own traffic.
"""

import argparse
import json
import random
from pathlib import Path

SUBJECTS = """
volcanoes, honeybees, the Roman Empire, inflation, chess, jazz, vaccines, black holes, coffee, democracy, sleep,
photosynthesis, electric cars, the French Revolution, machine learning, recycling, yoga, coral reefs, the stock market,
ancient Egypt, earthquakes, public libraries, remote work, football, bread baking, the internet, solar power, DNA,
meditation, the moon landing, gardening, social media, Shakespeare, climate change, bicycles, the human heart, taxes,
dinosaurs, photography, airports, the printing press, antibiotics, video games, rainforests, Japan, learning a language,
job interviews, wolves, bridges, cryptography, world trade, the Olympic Games, quantum mechanics, film making, tea,
friendship, databases, hurricanes, the Cold War, advertising, nutrition, submarines, opera, robots, camping, elections,
the immune system, Antarctica, small businesses, poetry, trains, evolution, insurance, museums, whales, farming, Brazil,
computer networks, parenting, the Renaissance, gravity, fashion, deserts, human rights, running, chocolate, memory,
nuclear energy, the Vikings, journalism, probability, city planning, cats, painting, satellites, mental health, rivers,
retirement savings, philosophy, smartphones, the Silk Road, basketball, chemistry, online shopping, birds, leadership,
India, space travel, time management, courts of law, the piano, mountains, customer service, bacteria, architecture,
hospitals, Greek myths, batteries, teaching, the oceans, cooking rice, newspapers, operating systems, horses, tourism,
the industrial revolution, weather forecasts, dancing, banks, forests, mathematics, volunteering, Canada, mirrors
"""
ESSAYS = """\
Explain {0} to a ten-year-old.
What should a beginner know about {0}?
Write a short story that involves {0} and {1}.
List five facts about {0}.
Compare {0} and {1}.
What are the advantages and disadvantages of {0}?
Write an email that invites a colleague to a talk on {0}.
Why do people care about {0}?
Give a short history of {0}.
Write a poem about {0}.
You are an expert on {0}. Answer a student who asks how to start.
Outline a blog post on {0}.
What is a common mistake about {0}, and what is true?
How might {0} change in the next twenty years?
Write a dialogue in which two friends argue about {0}.
Write a short news report on {0}.
Suggest a step-by-step plan to study {0} in one month.
Is there a link between {0} and {1}? Give your reasons.
Write three quiz questions on {0}, with their answers.
Describe {0} in one vivid paragraph."""
TASKS = """
reverses a string, finds the largest number in a list, counts the words in a file, checks whether a number is prime,
merges two sorted lists, removes duplicates from a list, computes a factorial, parses a date, sorts names by length,
finds a value by binary search, sums the digits of a number, converts Celsius to Fahrenheit, flattens a nested list,
checks whether brackets are balanced, computes the average of a list, transposes a matrix, counts vowels,
validates an email address, finds the depth of a tree, returns the Fibonacci numbers up to a limit
"""
PROGRAMS = """\
Write a {0} function that {1}.
Explain, with {0} code, a program that {1}.
How would you test a {0} function that {1}?"""
LANGUAGES = ["Python", "JavaScript", "Java", "C++"]
SUMS = """\
A shop sells {0} books a day at ${1} each. How much does it earn in {2} days?
Maria has {0} apples. She buys {1} more and gives away {2}. How many are left?
A train goes {0} miles an hour for {2} hours, and then {1} miles more. How far does it go?
Solve {2}x + {1} = {0} step by step.
A garden is {0} meters long and {1} meters wide. What are its area and its perimeter?"""
HELD_OUT_EVERY = 10
KINDS = ["essays", "code", "sums"]


def names_in(text: str) -> list[str]:
    return [" ".join(name.split()) for name in text.split(",")]


def prompts_on(subjects: list[str], tasks: list[str], kinds: list[str], draw: random.Random) -> list[str]:
    prompts = []
    if "essays" in kinds:
        prompts += [form.format(subject, draw.choice(subjects)) for subject in subjects for form in ESSAYS.splitlines()]
    if "code" in kinds:
        prompts += [form.format(name, task) for task in tasks for name in LANGUAGES for form in PROGRAMS.splitlines()]
    num_sums = len(subjects) * (2 if prompts else 20) * ("sums" in kinds)
    for form in draw.choices(SUMS.splitlines(), k=num_sums):
        prompts.append(form.format(draw.randint(20, 99), draw.randint(2, 19), draw.randint(2, 9)))
    draw.shuffle(prompts)
    return prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1500, help="the most prompts to train on")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args, draw = parser.parse_args(), random.Random(0)
    pools = names_in(SUBJECTS), names_in(TASKS)
    train = prompts_on(
        *([name for name in pool if name not in pool[::HELD_OUT_EVERY]] for pool in pools), args.kinds, draw
    )
    held_out = [
        each for each in prompts_on(*(pool[::HELD_OUT_EVERY] for pool in pools), args.kinds, draw) if each not in train
    ]
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, prompts in (("train", train[: args.count]), ("held_out", held_out[:64])):
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))


if __name__ == "__main__":
    main()
