"""The books: seven public-domain titles from NLTK's "Project Gutenberg Selections", cleaned and split."""

import re
from pathlib import Path

# How many times training reads each book, relative to the others. Children's books have the plainest English.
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
# Old books hold slurs and caricatures, which a demo should not learn to repeat.
UNWANTED = re.compile(r"nigg|negro|darky|mammy|epaminondas|\bjew(s|ess|ish)?\b|g[iy]ps[iy]", re.IGNORECASE)


def paragraphs(raw: str) -> list[str]:
    """The prose paragraphs, one line each, without headings, notes or marks of emphasis."""
    lines = (" ".join(block.replace("_", "").split()) for block in re.split(r"\n\s*\n", raw))
    prose = (
        line for line in lines if re.search("[a-z]", line) and not line.startswith(("[", "*", "CHAPTER", "Chapter"))
    )
    return [line for line in prose if not UNWANTED.search(line)]


def split(folder: str | Path, book: str) -> tuple[list[str], list[str]]:
    """A book's paragraphs for training, and its last few, which are held out."""
    path = Path(folder) / f"{book}.txt"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: pass the folder of NLTK's `gutenberg` corpus")
    found = paragraphs(path.read_text(encoding="latin-1"))
    cut = round(len(found) * (1 - HELD_OUT_SHARE))
    return found[:cut], found[cut:]


def training_texts(folder: str | Path) -> list[str]:
    """One text for each of BOOKS."""
    return ["\n\n".join(split(folder, book)[0]) for book in BOOKS]


def held_out_texts(folder: str | Path) -> list[str]:
    """The end of each of BOOKS, which neither the vocabulary nor the model has seen."""
    return ["\n\n".join(split(folder, book)[1]) for book in BOOKS]


def sentences(texts: list[str]) -> list[str]:
    """The short sentences of the texts, for a chat's user to say."""
    found = (part.strip("\"' ") for text in texts for part in re.split(r"(?<=[a-z]{3}[.?!])[\"']?\s+|\n+", text))
    return [sentence for sentence in found if 12 <= len(sentence) <= 110 and '"' not in sentence]
