"""What to say of faults that more than one check can find."""

BY_HAND = (
    "Or have the script build each optimizer itself, and put {optimizer} and {lr} in the command; "
    "or use steepest.Function."
)
SEVERAL = (
    "The script steps several optimizers, {}, and only one can be replaced. "
    "Have it train one model once, with one optimizer. " + BY_HAND.replace("{", "{{").replace("}", "}}")
)
RESUMES = (
    "The script resumes from an earlier run's checkpoint: {}. Every run must start afresh. "
    "Turn resuming off, move the checkpoint away, or give the script {{out}} as its folder for checkpoints."
)
