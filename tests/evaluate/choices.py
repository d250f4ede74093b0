"""The rule of docs/evaluation.md for one position, written out apart from the product."""


def caused_and_kept(teacher, plain, picked):
    """From two vectors of probabilities, and the token that an arm picks."""
    best, wanted = teacher.max(0)
    sure, lifted = best >= 0.5, best >= 0.2 and best >= 20 * plain[wanted]
    caused = (sure and plain[wanted] < 0.1) or lifted or teacher[plain.argmax()] < 0.1 * best
    rejected = teacher[picked] < 0.1 * best or (lifted and teacher[picked] < plain[picked])
    return bool(caused), bool(caused and (picked == wanted if sure else not rejected))
