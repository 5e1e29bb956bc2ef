"""The page's texts about the two papers."""

TITLE = "Does momentum help stochastic gradient descent?"
PAPERS = (
    "Kidambi, Netrapalli, Jain and Kakade (ICLR 2018, arXiv:1803.05591) argue that heavy ball and "
    "Nesterov beat SGD only through minibatching, while their Accelerated SGD (ASGD) gains at any "
    "batch size. Kumar and Varshney, in “Comparison of Modern Variants of Stochastic Gradient "
    "Descent”, reproduce that and add Adam."
)
ABOUT_CLAIMS = (
    "Each claim is judged twice, from this run and at its scale: in a replay of what Kumar and "
    "Varshney ran, and with every optimizer tuned fairly. To slow down like κ is to need steps in "
    "proportion to the condition number, and like √κ is full acceleration. The autoencoder's "
    "claims are about its training loss, and their evidence says if the test loss disagrees."
)

RULES = [
    "± gives a 95% interval by Student's t: of a slope, or of the differences between two "
    "optimizers on paired seeds, with Holm's correction within a claim. Intervals leave out the "
    "luck of tuning and of the choice of images. That of an error is never narrower than one test "
    "image.",
    "A claim is supported if every interval lies on its side, contradicted if any lies on the "
    "other, and otherwise inconclusive. For “level” and “does not beat” the side is set by the "
    "margin in params.yaml: the interval must rule out a larger difference, or a larger gain. A "
    "method that diverged on any seed loses to one that did not.",
    "A run reaches the target between two evaluations, or after its last one. A claim about speed "
    "is decided only by a difference that holds wherever in those ranges the crossings lie.",
    "A claim gets no verdict where the run lacks what it speaks of: the data set, the batch size, "
    "the schedule, the built-in optimizers, κ of 1,024 and more, a minibatch of √κ, or a second "
    "seed. Nor do two optimizers that both end no better than chance decide anything.",
    "A slope above 0.75 is like κ, and one below is like √κ. By the same rule a gain over SGD "
    "counts as acceleration above the fourth root of κ. The fair verdicts use the exact optimum "
    "on the papers' two distributions, gaussian and discrete, which have one stiff direction (of "
    "high curvature) and one flat one.",
]

# (subject, published, implemented)
DEVIATIONS = [
    (
        "Linear regression",
        "Both describe stochastic gradients. Kumar and Varshney's notebook steps on all of 1,000 "
        "fixed samples, with a bias term, in float32.",
        "A fresh sample at each step, no bias, float64. The replay follows the notebook.",
    ),
    (
        "Discrete distribution",
        "The second input is (2/κ)·e₂, for a condition number of κ²/4.",
        "discrete uses √(2/κ)·e₂. The printed form is run too, as discrete_printed.",
    ),
    (
        "Underflow",
        "Kumar and Varshney discard runs whose loss reaches 0.",
        "The state is rescaled, so no run is lost.",
    ),
    (
        "Grid winner",
        "The lowest error among the trials that converged.",
        "The lowest mean log loss over all trials, among points whose trials converged.",
    ),
    (
        "Search range",
        "A 10×10 grid, with momentum up to 0.9.",
        "That grid, a wider one, and a continuous search on the exact expected loss.",
    ),
    (
        "Momentum",
        "Kumar and Varshney's text starts the buffer at w₀, and its Nesterov looks ahead.",
        "As in the torch.optim that they ran: zero, and PyTorch's equivalent form of Nesterov.",
    ),
    (
        "Autoencoder loss and initial weights",
        "Their notebook takes the square root of the squared error per image, averaged over "
        "an epoch's steps. PyTorch's default initialisation; the images are never shuffled.",
        "The squared error itself, after the epoch; sparse initialisation as in Martens (2010); "
        "shuffled. The replay follows the notebook.",
    ),
    (
        "Tuning",
        "By hand, from 10-epoch curves.",
        "One automatic search with the same training steps for every optimizer, on seeds of its "
        "own, in the effective step and the memory.",
    ),
    (
        "Conflicting numbers",
        "Batch 120 or 128; momentum 0.05 or 0.5; 80 or 120 epochs; 30 or 50 epochs.",
        "At full scale: 128; 0.5; 120; 30.",
    ),
    (
        "Schedules",
        "In their notebooks a check acts an epoch late, the first never cuts, the fixed "
        "schedule watches the training loss, and the optimizer is built anew each epoch.",
        "A tuned variant warms up and anneals to zero, step by step. In an untuned one a check "
        "acts at once, the first compares with the untrained network, and the optimizer keeps its "
        "state. The replay follows the notebooks.",
    ),
    (
        "Adam at batch 128",
        "Their runs of that name construct ASGD.",
        "Adam, tuned. The replay has none.",
    ),
    (
        "BatchNorm in evaluation",
        "Running averages, at 313 steps an epoch or more.",
        "Statistics measured at the weights that are evaluated. Only the full-scale replay keeps "
        "running averages.",
    ),
    (
        "ResNet block and validation images",
        "Their block discards the output of its first normalisation, and its ReLU reaches "
        "the shortcut. Its validation images are augmented.",
        "The usual pre-activation block, and validation images as they are, in the replay too.",
    ),
    (
        "Last batch",
        "Their notebooks keep a short last batch.",
        "Images that do not fill a batch sit that epoch out. The replay keeps them.",
    ),
    (
        "Spread",
        "One ± figure, which reads as the spread over the final epochs.",
        "The spread over those epochs and the spread over seeds, separately.",
    ),
    (
        "Scale",
        "10,000 MNIST images; PreResNet-44 on all of CIFAR-10.",
        "As named on each claim, table and figure.",
    ),
]
