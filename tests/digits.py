"""scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), split once."""

import functools

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits


@functools.cache
def split():
    images, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def init_network(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first, (64, 32)) / 8, jax.random.normal(second, (32, 10)) / 6


def network_loss(params, batch):
    return cross_entropy(jax.nn.relu(batch[0] @ params[0]) @ params[1], batch[1])
