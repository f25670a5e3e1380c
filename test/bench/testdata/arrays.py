"""A numpy job. One method leaks, through the same call of numpy's that the others use."""
import os
import sys

import numpy as np


class Gallery:
    def __init__(self):
        self.seen = []

    def remember(self, image):
        self.seen.append(np.ones(image.size // 16))

    def blur(self, image):
        weights = np.ones(image.shape)
        return (image * weights + np.roll(image, 1)) / 2


def tiles(image):
    for row in image[::4]:
        yield np.sort(row)


def main():
    gallery = Gallery()
    for _ in range(1000):
        image = np.ones((128, 1024))
        gallery.remember(gallery.blur(image))
        sum(tile[0] for tile in tiles(image))
    if "killed" in sys.argv:  # as a service ends, without freeing anything
        os._exit(0)


main()
