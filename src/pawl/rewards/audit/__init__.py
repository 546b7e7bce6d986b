"""Whether rewards are sound: junk against honest answers, noise, bias, and agreement with labels."""
