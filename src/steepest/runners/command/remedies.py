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
OVERWRITES = (
    "The script was about to change {}, which is outside the working folder and was not made by a run of this study. "
    "It was stopped first, and the file is unharmed. Give the script {{out}} or a relative path inside the working "
    "folder for what it saves, or move that file away."
)
