"""From a recipe to an image, and from an image to a template: a warm snapshot that clones start from."""
