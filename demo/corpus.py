"""The training books: seven public-domain titles from NLTK's "Project Gutenberg Selections", cleaned and split.

`python -m kimi_k3.demo.corpus BOOKS` writes text for `kimi-k3 compare` and `kimi-k3 prune` into the current folder.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

# Training reads each book this many times, relative to the others. Children's books have the plainest English.
BOOKS = {
    "bryant-stories": 3,
    "burgess-busterbrown": 3,
    "carroll-alice": 3,
    "edgeworth-parents": 2,
    "austen-emma": 1,
    "austen-persuasion": 1,
    "austen-sense": 1,
}
HELD_OUT_SHARE = 0.04
HELD_OUT_FILE = "held-out.txt"
CALIBRATION_FILE = "calibration.txt"
CALIBRATION_CHARACTERS = 20_000  # Calibration takes this much from the start of each book.

# Old books hold slurs and caricatures, which a demo should not learn to repeat.
OFFENSIVE = re.compile(r"nigg|negro|darky|mammy|epaminondas|\bjew(s|ess|ish)?\b|g[iy]ps[iy]", re.IGNORECASE)
NON_PROSE_STARTS = ("[", "*", "CHAPTER", "Chapter")
PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
# A sentence ends after three small letters, so that "Mr." and "Mrs." do not end one.
SENTENCE_BREAK = re.compile(r"(?<=[a-z]{3}[.?!])[\"']?\s+|\n+")
MIN_SENTENCE_LENGTH = 12
MAX_SENTENCE_LENGTH = 110


class BookSplit(NamedTuple):
    """A book's paragraphs for training, and its last few, which are held out."""

    training: list[str]
    held_out: list[str]


def paragraphs(raw_text: str) -> list[str]:
    """Return the prose paragraphs, each on one line, without headings, notes or the underscores of emphasis."""
    kept = []
    for block in PARAGRAPH_BREAK.split(raw_text):
        paragraph = " ".join(block.replace("_", "").split())
        is_prose = re.search("[a-z]", paragraph) and not paragraph.startswith(NON_PROSE_STARTS)
        if is_prose and not OFFENSIVE.search(paragraph):
            kept.append(paragraph)
    return kept


def split_book(folder: str | Path, book: str) -> BookSplit:
    path = Path(folder) / f"{book}.txt"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: pass the folder of NLTK's `gutenberg` corpus")
    prose = paragraphs(path.read_text(encoding="latin-1"))
    num_training = round(len(prose) * (1 - HELD_OUT_SHARE))
    return BookSplit(training=prose[:num_training], held_out=prose[num_training:])


def training_texts(folder: str | Path) -> list[str]:
    """Return one text to train on for each of `BOOKS`."""
    return ["\n\n".join(split_book(folder, book).training) for book in BOOKS]


def held_out_texts(folder: str | Path) -> list[str]:
    """Return the end of each of `BOOKS`, which neither the vocabulary nor the model has seen."""
    return ["\n\n".join(split_book(folder, book).held_out) for book in BOOKS]


def sentences(texts: list[str]) -> list[str]:
    """Return the short sentences of the texts, for a chat's user to say."""
    kept = []
    for text in texts:
        for part in SENTENCE_BREAK.split(text):
            sentence = part.strip("\"' ")
            if MIN_SENTENCE_LENGTH <= len(sentence) <= MAX_SENTENCE_LENGTH and '"' not in sentence:
                kept.append(sentence)
    return kept


def write_texts(folder: str | Path, out: Path) -> None:
    """Write the held-out text and a part of the training text into new files."""
    texts = {
        HELD_OUT_FILE: held_out_texts(folder),
        CALIBRATION_FILE: [text[:CALIBRATION_CHARACTERS] for text in training_texts(folder)],
    }
    for name, parts in texts.items():
        with (out / name).open("x", encoding="utf-8") as file:
            file.write("\n\n".join(parts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="the folder of NLTK's gutenberg corpus")
    write_texts(parser.parse_args().books, Path())
