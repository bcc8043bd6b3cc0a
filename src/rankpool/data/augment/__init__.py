"""Augmentation in which each image gets its own draw, from a stream that nothing else uses."""

from rankpool.data.augment.geometry import random_crop, random_flip, random_turn, turn
from rankpool.data.augment.mixing import Mixer, erase
from rankpool.data.augment.transforms import EachImage, Transforms
