"""What Splitserve's processes say to each other, and how they prove that they belong together."""
