"""One probe and one editor, made with the public names of lm-eval-kprobe alone."""
