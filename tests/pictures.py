"""Reads a drawn picture as a viewer would."""

import numpy as np


def pixels(ax):
    ax.figure.canvas.draw()
    return np.array(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255


def colour(ax, x, y):
    image = pixels(ax)
    column, row = ax.transData.transform((x, y)).astype(int)
    return image[row, column]


def darkness(ax, x, y):
    """Of the darkest pixel close to a point, from 0 to 1."""
    image = pixels(ax)
    column, row = ax.transData.transform((x, y)).astype(int)
    return 1 - image[row - 2 : row + 3, column - 1 : column + 2].mean(2).min()


def visible_ticks(axis):
    low, high = sorted(axis.get_view_interval())
    ticks = axis.get_major_ticks() + axis.get_minor_ticks()
    return [t.label1 for t in ticks if t.label1.get_text() and low <= t.get_loc() <= high]
