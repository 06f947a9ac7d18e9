"""The ways to cut a product or an attention into blocks, what each costs, and the choice among them."""
