"""One informer for each kind of object, shared by admission and the controllers."""
