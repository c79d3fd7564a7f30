"""Makes the tests of a wait fail where a card could, to see whether the kernel obeys them."""
