"""Routing a shop's support tickets to the right team."""

import random

_PROBLEMS = {
    "payment": (
        "I was charged twice for the {item}.",
        "My card shows a payment of ${amount} that I do not recognise.",
        "The invoice for the {item} has the wrong tax number on it.",
        "You took ${amount} more than the price on the product page.",
        "My discount code was not applied to the {item}.",
        "Could you send me a receipt for the ${amount} I paid on {day}?",
        "The payment was declined, but ${amount} still left my bank.",
        "Why did my monthly fee go up to ${amount}?",
    ),
    "delivery": (
        "My {item} was due on {day} and has not arrived.",
        "The tracking page for the {item} has not changed since {day}.",
        "The courier says the {item} was left at my door, but nothing is there.",
        "Can you send the {item} to my office instead of my home?",
        "When will the {item} be shipped?",
        "The parcel with my {item} went to the wrong street.",
        "Nobody is home on {day}. Can the driver come another time?",
        "My {item} has been stuck at customs since {day}.",
    ),
    "return": (
        "The {item} came broken and I want to send it back.",
        "I changed my mind about the {item}. How do I return it?",
        "The {item} is too small. Can I swap it for a larger one?",
        "You sent the {item} in the wrong colour, and I would like an exchange.",
        "The {item} fell apart on {day}. I want a replacement.",
        "I need a label to post the {item} back to you.",
        "I was given the {item} as a gift and do not want it.",
        "The {item} looks nothing like the photo. Please take it back.",
    ),
    "login": (
        "I forgot my password and the reset email never comes.",
        "I have been locked out since {day}.",
        "How do I change the email address on my profile?",
        "Somebody else signed in as me on {day}.",
        "Please delete my profile and all of my data.",
        "I have a new phone, so I no longer get the sign-in code.",
        "I registered twice by mistake. Can you merge the two logins?",
        "It has said since {day} that my username does not exist.",
    ),
    "website": (
        "The page for the {item} shows error 500.",
        "Your app crashes whenever I search for a {item}.",
        "The photos of the {item} do not load in my browser.",
        "Nothing happens when I click the button under the {item}.",
        "The site has been extremely slow since {day}.",
        "On my tablet the menu covers the whole screen.",
        "The link to the {item} leads to a blank page.",
        "The search box has been frozen since the update on {day}.",
    ),
}
_ITEMS = ("jacket", "desk lamp", "backpack", "kettle", "tent", "rug", "helmet", "bookshelf", "blender", "raincoat")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_OPENINGS = ("", "", "Hi.", "Hello.", "Good morning.", "Sorry to bother you.", "This is urgent.", "Second time asking.")
_CLOSINGS = ("", "", "Thanks.", "Please help.", "What can I do?", "I hope to hear from you soon.", "Not happy.")


def data() -> dict[str, list[dict[str, str]]]:
    choose, tickets = random.Random(0), dict[str, str]()
    while len(tickets) < 1200:
        team = choose.choice(list(_PROBLEMS))
        details = {"item": choose.choice(_ITEMS), "day": choose.choice(_DAYS), "amount": choose.randrange(5, 200)}
        parts = choose.choice(_OPENINGS), choose.choice(_PROBLEMS[team]).format(**details), choose.choice(_CLOSINGS)
        tickets[" ".join(filter(None, parts))] = team
    return {"tickets.jsonl": [{"ticket": ticket, "team": team} for ticket, team in tickets.items()]}
