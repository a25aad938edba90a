"""Small decoders in the forms that exporters give them."""

import numpy as np
from nets import Net
from onnx import TensorProto, helper

WORDS, WIDTH, HEADS = 600, 64, 2
CACHES = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


class TokenNet(Net):
    def __init__(self, tokens="tokens", **settings):
        super().__init__(**settings)
        self.inputs.clear()
        self.x = self.input("input_ids", ("batch", tokens), np.int64)

    def feeds(self, count=32, length=24, words=WORDS):
        return [{"input_ids": self.rng.integers(0, words, (1, length))} for _ in range(count)]


class Decoder(TokenNet):
    """Llama's layout: RMSNorm, gated feed-forward layers, and a head that is the table."""

    def __init__(self, cache=False, merged=False, tokens="tokens", loud=6.0):
        super().__init__(tokens)
        self.table, self.places = self.normal(WORDS, WIDTH), self.normal(128, WIDTH, spread=0.5)
        outliers = np.where(np.arange(WIDTH) % 16 == 3, loud, 1.0)
        self.gains = [self.const(self.rng.uniform(0.5, 1, WIDTH) * outliers) for _ in range(5)]
        sizes = [(WIDTH, WIDTH)] * 4 + [(WIDTH, 4 * WIDTH)] * 2 + [(4 * WIDTH, WIDTH)]
        self.weights = [[self.normal(*s, spread=0.4 * s[0] ** -0.5) for s in sizes] for _ in "ab"]
        self.input("attention_mask", ("batch", "total"), np.int64)
        self.input("position_ids", ("batch", tokens), np.int64)
        shape = ("batch", HEADS, "past_sequence_length", WIDTH // HEADS)
        pasts = [self.input(f"past_key_values.{name}", shape) for name in CACHES if cache]
        if merged:
            results = self.op(
                "If",
                self.input("use_cache_branch", (1,), bool),
                then_branch=self.body(lambda: self.stack(pasts)),
                else_branch=self.body(lambda: self.stack([])),
                outputs=5,
                name="cached",
            )
        else:
            results = self.stack(pasts)
        names = ["logits", *(f"present.{name}" for name in CACHES if cache)]
        self.nodes += [helper.make_node("Identity", [r], [n]) for r, n in zip(results, names)]  # noqa: B905
        self.proto = self.model(*names)
        self.proto.graph.output[0].CopyFrom(
            helper.make_tensor_value_info("logits", TensorProto.FLOAT, ("batch", tokens, WORDS))
        )

    def norm(self, x, gain):
        power = self.op("ReduceMean", self.op("Mul", x, x), axes=[-1])
        return self.op("Mul", self.op("Div", x, self.op("Sqrt", power)), gain)

    def heads(self, x):
        split = self.op("Reshape", x, self.ints(0, 0, HEADS, -1))
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def stack(self, pasts):
        op, presents = self.op, []
        x = op("Add", op("Gather", self.table, self.x), op("Gather", self.places, "position_ids"))
        seen = op("Sub", op("CumSum", "attention_mask", self.const(1, np.int64)), self.ints(1))
        order = (
            op("Unsqueeze", seen, self.ints(1, 2)),
            op("Unsqueeze", "position_ids", self.ints(1, 3)),
        )
        mask = op("Where", op("LessOrEqual", *order), self.const(0), self.const(-1e9))
        for layer, (*attending, out, gate, up, down) in enumerate(self.weights):
            y = self.norm(x, self.gains[2 * layer])
            query, *own = (self.heads(op("MatMul", y, weight)) for weight in attending)
            if pasts:
                own = [op("Concat", pasts[2 * layer + n], own[n], axis=2) for n in (0, 1)]
            presents += own
            scores = op("MatMul", query, op("Transpose", own[0], perm=[0, 1, 3, 2]))
            scores = op("Add", op("Mul", scores, self.const((WIDTH / HEADS) ** -0.5)), mask)
            y = op("Transpose", op("MatMul", op("Softmax", scores), own[1]), perm=[0, 2, 1, 3])
            x = op("Add", x, op("MatMul", op("Reshape", y, self.ints(0, 0, -1)), out))
            y = self.norm(x, self.gains[2 * layer + 1])
            gated = op("MatMul", y, gate)
            y = op("Mul", op("Mul", gated, op("Sigmoid", gated)), op("MatMul", y, up))
            x = op("Add", x, op("MatMul", y, down))
        head = op("Transpose", self.table)
        return [op("MatMul", self.norm(x, self.gains[4]), head), *presents]


def whole_feed(session, tokens, cache=None):
    """The inputs of one step, as a generation loop makes them."""
    past = 0 if cache is None else cache[0].shape[2]
    cache = cache or [np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)] * len(CACHES)
    feed = {
        "input_ids": tokens,
        "attention_mask": np.ones((1, past + tokens.shape[1]), np.int64),
        "position_ids": past + np.arange(tokens.shape[1])[None],
        "use_cache_branch": np.array([past > 0]),
    } | {f"past_key_values.{name}": array for name, array in zip(CACHES, cache, strict=True)}
    return {port.name: feed[port.name] for port in session.get_inputs()}


def greedy(session, prompt, count, forced=None):
    """The tokens and their logits. With `forced`, those tokens go in instead."""
    tokens, logits, cache = prompt, [], None
    for step in range(count):
        scores, *cache = session.run(None, whole_feed(session, tokens, cache))
        logits.append(scores[0, -1])
        tokens = np.array([[logits[-1].argmax() if forced is None else forced[step]]])
    return np.argmax(logits, 1), np.array(logits)
