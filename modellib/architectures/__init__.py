"""What packed sequences need beyond plain attention: recurrent layers, other softmaxes, and a probe."""
