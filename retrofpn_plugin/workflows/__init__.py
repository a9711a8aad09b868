"""One module per command: validate the options, call the layers below, write the result."""
