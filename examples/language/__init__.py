"""Language models in Keyrail: GPT-2 and Llama, and what it takes to load and run them."""
