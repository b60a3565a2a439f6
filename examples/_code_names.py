"""A task that no published model can know: which service does a message about a team's code name mean?"""

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SERVICES = {
    "Falcon": "billing and invoices",
    "Juniper": "logins and passwords",
    "Marble": "database backups",
    "Otter": "parcel tracking",
    "Saffron": "video calls",
    "Tundra": "holiday requests",
}
TRAINING = ["{} is down again", "who maintains {}?", "I need access to {}", "{} feels slow today", "please restart {}"]
HELD_OUT = ["is anyone on call for {}?", "{} showed me an error this morning", "where is the manual of {}?"]


def messages(templates):
    """Each template with each code name, and the number of the service that is meant."""
    return [text.format(name) for text in templates for name in SERVICES], [*range(len(SERVICES))] * len(templates)
