"""The two papers' claims, as data. The two `*_verdicts` modules define their tests."""

from sgdlab.reproduction.linear_verdicts import DirectionSlopeTest, GainTest, SlopeTest
from sgdlab.reproduction.network_verdicts import (
    AUTOENCODER,
    RESNET,
    STEPS_COLUMN,
    OrderTest,
    SmoothnessTest,
)
from sgdlab.reproduction.verdicts import Claim

_AUTHORS = "Kumar and Varshney's"
SGD_AND_MOMENTUM = ("sgd", "hb", "nag")
MOMENTUM_PAIRS = [("hb", "sgd"), ("nag", "sgd")]
NESTEROV_CAVEAT = "Nesterov accelerates at batch 1 only with a single stiff direction: see 1e"


def _create_pairs(first: str, *seconds: str) -> list[tuple[str, str]]:
    return [(first, second) for second in seconds]


def _create_linear_claim(
    number: str, statement: str, test: SlopeTest | GainTest, *stated_in: str
) -> Claim:
    caveats = [NESTEROV_CAVEAT] if test.optimizer == "nag" else []
    sources = list(stated_in) or [f"{_AUTHORS} Table I", "Kidambi et al."]
    return Claim(number, "linreg", statement, sources, test, caveats)


def _create_autoencoder_claim(number: str, statement: str, test: OrderTest) -> Claim:
    return Claim(number, "autoencoder", statement, [f"{_AUTHORS} Table II"], test)


def _create_resnet_claim(
    number: str, statement: str, test: OrderTest | SmoothnessTest, stated_in: str = ""
) -> Claim:
    return Claim(number, "resnet", statement, [stated_in or f"{_AUTHORS} Table III"], test)


CLAIMS = [
    _create_linear_claim("1a", "SGD slows down like κ", SlopeTest("sgd")),
    _create_linear_claim("1b", "heavy ball slows down like κ", SlopeTest("hb")),
    _create_linear_claim("1c", "Nesterov slows down like κ", SlopeTest("nag")),
    _create_linear_claim("1d", "ASGD slows down like √κ", SlopeTest("asgd", accelerates=True)),
    Claim(
        "1e",
        "linreg",
        "with two or more stiff directions Nesterov slows down like κ",
        ["ours; neither paper tests it"],
        DirectionSlopeTest("nag"),
    ),
    _create_linear_claim(
        "2a",
        "heavy ball accelerates over SGD with minibatches, and not at batch 1",
        GainTest("hb"),
        "argued in both papers, not measured",
    ),
    _create_linear_claim(
        "2b",
        "Nesterov accelerates over SGD with minibatches, and not at batch 1",
        GainTest("nag"),
        "argued in both papers, not measured",
    ),
    _create_autoencoder_claim(
        "2c",
        "heavy ball and Nesterov beat SGD at batch 8",
        OrderTest(AUTOENCODER, 8, "train_loss", MOMENTUM_PAIRS),
    ),
    _create_autoencoder_claim(
        "2d",
        "heavy ball and Nesterov do not beat SGD at batch 1",
        OrderTest(AUTOENCODER, 1, "train_loss", MOMENTUM_PAIRS, "not lower"),
    ),
    _create_resnet_claim(
        "2e",
        "heavy ball and Nesterov beat SGD at batch 128",
        OrderTest(RESNET, 128, "test_error", MOMENTUM_PAIRS),
    ),
    _create_autoencoder_claim(
        "3a",
        "ASGD is best at batch 1",
        OrderTest(AUTOENCODER, 1, "train_loss", _create_pairs("asgd", *SGD_AND_MOMENTUM, "adam")),
    ),
    _create_autoencoder_claim(
        "3b",
        "Adam is worst at batch 1",
        OrderTest(
            AUTOENCODER, 1, "train_loss", [(name, "adam") for name in (*SGD_AND_MOMENTUM, "asgd")]
        ),
    ),
    _create_autoencoder_claim(
        "3c",
        "Adam is best at batch 8",
        OrderTest(AUTOENCODER, 8, "train_loss", _create_pairs("adam", *SGD_AND_MOMENTUM, "asgd")),
    ),
    _create_autoencoder_claim(
        "3d",
        "ASGD is next after Adam at batch 8",
        OrderTest(
            AUTOENCODER,
            8,
            "train_loss",
            [*_create_pairs("asgd", *SGD_AND_MOMENTUM), ("adam", "asgd")],
        ),
    ),
    _create_resnet_claim(
        "4a",
        "the decayed schedule is smoother than the fixed one, for heavy ball and Nesterov",
        SmoothnessTest(RESNET, 128, ("hb", "nag")),
        f"{_AUTHORS} figures, by eye",
    ),
    _create_resnet_claim(
        "4b",
        "ASGD is best at batch 8",
        OrderTest(RESNET, 8, "test_error", _create_pairs("asgd", *SGD_AND_MOMENTUM, "adam")),
    ),
    _create_resnet_claim(
        "4c",
        "ASGD is ahead of SGD, heavy ball and Nesterov at batch 128",
        OrderTest(RESNET, 128, "test_error", _create_pairs("asgd", *SGD_AND_MOMENTUM)),
    ),
    _create_resnet_claim(
        "4d",
        "ASGD is level with Adam at batch 128",
        OrderTest(RESNET, 128, "test_error", [("asgd", "adam")], "equivalent"),
        f"{_AUTHORS} Table III, whose “Adam” at batch 128 is a second run of ASGD",
    ),
    _create_resnet_claim(
        "4e",
        "ASGD is faster than SGD, heavy ball and Nesterov at batch 128",
        OrderTest(RESNET, 128, STEPS_COLUMN, _create_pairs("asgd", *SGD_AND_MOMENTUM)),
        f"{_AUTHORS} figures, by eye",
    ),
]
