"""Write images/scenes.png, which shows each example scene as ``eval --render`` does."""

import importlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from unity_rl.envs.settings import Parameters

SCENES = [
    ["GridWorld", "PushBlock", "Hallway"],
    ["Sorter", "Pyramids", "SoccerTwos"],
    ["PushBlockCollab", "DungeonEscape", "FoodCollector"],
]
WIDTH, HEIGHT, TITLE = 420, 434, 36

sheet = Image.new("RGB", (3 * WIDTH, 3 * (TITLE + HEIGHT)), (44, 48, 56))
pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
for (row, column), name in np.ndenumerate(SCENES):
    scene_type = getattr(importlib.import_module(f"unity_rl.envs.scenes.{name.lower()}"), name)
    draw, _ = scene_type(1, np.random.default_rng(3), Parameters(())).top_view()
    picture = ImageOps.contain(Image.fromarray(draw()), (WIDTH, HEIGHT), Image.Resampling.BOX)
    left, top = column * WIDTH, row * (TITLE + HEIGHT) + TITLE
    pen.text((left + WIDTH / 2, top - 4), name, "white", font, anchor="ms")
    sheet.paste(picture, (left, top + (HEIGHT - picture.height) // 2))
sheet.quantize(64, Image.Quantize.FASTOCTREE).save(
    Path(__file__).parent / "images" / "scenes.png", optimize=True
)
