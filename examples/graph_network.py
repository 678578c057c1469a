"""A graph attention network that finds the communities of a graph from a few labelled nodes."""

import numpy as np

import minidl as md
from minidl import layers, ops, optim


class GraphAttention(layers.Layer):
    """Gives each node a weighted mean of its neighbours. An edge runs from `sources[n]` to `targets[n]`."""

    def __init__(self, width):
        super().__init__()
        self.project = layers.Dense(width)
        self.score = layers.Dense(2, bias=False)

    def forward(self, x, sources, targets):
        x = self.project(x)
        scores = self.score(x)
        logits = ops.leaky_relu(scores[sources, 0] + scores[targets, 1], 0.2)
        # A softmax over the edges that reach each node.
        largest = ops.full(len(x), -np.inf, like=x).at[targets].max(logits)
        weights = ops.exp(logits - largest[targets])
        weights = weights / ops.zeros(len(x), like=x).at[targets].add(weights)[targets]
        return ops.zeros_like(x).at[targets].add(weights[:, None] * x[sources])


class GraphNetwork(layers.Layer):
    def __init__(self, classes, width=16):
        super().__init__()
        self.first, self.second = GraphAttention(width), GraphAttention(classes)

    def forward(self, x, sources, targets):
        return self.second(ops.relu(self.first(x, sources, targets)), sources, targets)


def communities(nodes, classes, generator):
    """A graph with most edges inside a community. A node's own features say little about which it is in."""
    labels = np.arange(nodes) % classes
    linked = np.triu(generator.random((nodes, nodes)) < np.where(labels[:, None] == labels, 24, 1) / nodes)
    features = np.eye(classes)[labels] + generator.normal(0, 1.2, (nodes, classes))
    return features.astype("float32"), *np.nonzero(linked | linked.T | np.eye(nodes, dtype=bool)), labels


def main(nodes=300, classes=3, labelled=45, steps=100):
    md.seed(0)
    *graph, labels = (md.tensor(each, md.device()) for each in communities(nodes, classes, np.random.default_rng(0)))
    model = GraphNetwork(classes).to_device(md.device())
    model(*graph)
    adam = optim.Adam(model.parameters(), 0.02, weight_decay=0.01)

    @md.compile
    def step():
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(*graph)[:labelled], labels[:labelled])
        adam.step(tape.gradients(loss))

    for _ in range(steps):
        step()
    print(f"accuracy from the features alone: {ops.accuracy(graph[0][labelled:], labels[labelled:]):.3f}")
    print(f"accuracy: {ops.accuracy(model.eval()(*graph)[labelled:], labels[labelled:]):.3f}")


if __name__ == "__main__":
    main()
