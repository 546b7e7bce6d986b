"""Reading rows, turning them into prompts, and splitting them."""
