import base64
import io

from helpers import random_ids
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray((2 * random_ids(height, width, 3, seed=seed)).byte().numpy())


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(encoded(picture)).decode()}"
