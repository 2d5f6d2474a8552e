"""What serves a torch overload for which no operator has sharding rules."""
