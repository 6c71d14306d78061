# Model-written Jinja sentence templates for ConceptNet's relations.
#
# `head` and `tail` may take an article, a gerund or a plural. `bare_head` and `bare_tail` stay as
# they are. A relation's first template ends in the tail: it is the prompt of the hits tasks.

Antonym:
  - "The opposite of {{ bare_head }} is {{ bare_tail }}."
  - "{{ bare_head }} and {{ bare_tail }} are opposites."
AtLocation:
  - "A good place to find {{ head }} is the {{ bare_tail }}."
  - "You can find {{ head }} in {{ tail }}."
  - "You can find {{ head }} at {{ tail }}."
CapableOf:
  - "{{ head }} can {{ bare_tail }}."
  - "{{ head }} is able to {{ bare_tail }}."
  - "{{ head }} will often {{ bare_tail }}."
Causes:
  - "{{ head }} causes {{ tail }}."
  - "{{ head }} can lead to {{ tail }}."
  - "{{ head }} may make you {{ bare_tail }}."
CausesDesire:
  - "{{ head }} makes people want to {{ bare_tail }}."
  - "{{ head }} gives you a wish for {{ tail }}."
CreatedBy:
  - "{{ head }} is created by {{ tail }}."
  - "{{ head }} comes from {{ tail }}."
DefinedAs:
  - "{{ head }} is defined as {{ tail }}."
  - "{{ head }} means {{ tail }}."
DesireOf:
  - "The wish of {{ head }} is to {{ bare_tail }}."
  - "{{ head }} longs for {{ tail }}."
Desires:
  - "{{ head }} wants {{ tail }}."
  - "{{ head }} would like to {{ bare_tail }}."
HasA:
  - "{{ head }} has {{ tail }}."
  - "{{ head }} contains {{ tail }}."
  - "{{ head }} comes with {{ tail }}."
HasFirstSubevent:
  - "When you {{ bare_head }}, first you {{ bare_tail }}."
  - "{{ head }} begins with {{ tail }}."
HasLastSubevent:
  - "When you {{ bare_head }}, finally you {{ bare_tail }}."
  - "{{ head }} ends with {{ tail }}."
HasPainCharacter:
  - "The pain of {{ head }} feels like {{ tail }}."
  - "{{ head }} hurts in a way that is {{ tail }}."
HasPainIntensity:
  - "The pain of {{ head }} is {{ bare_tail }}."
  - "{{ head }} brings {{ bare_tail }} pain."
HasPrerequisite:
  - "{{ head }} requires {{ tail }}."
  - "In order to {{ bare_head }}, you need {{ tail }}."
  - "In order to {{ bare_head }}, you have to {{ bare_tail }}."
HasProperty:
  - "{{ head }} is {{ bare_tail }}."
  - "{{ head }} can be {{ bare_tail }}."
  - "{{ head }} is usually {{ bare_tail }}."
HasSubevent:
  - "When you {{ bare_head }}, you {{ bare_tail }}."
  - "While {{ head }}, you might {{ bare_tail }}."
  - "{{ head }} involves {{ tail }}."
InheritsFrom:
  - "{{ head }} is a special case of {{ tail }}."
  - "{{ head }} has the features of {{ tail }}."
InstanceOf:
  - "{{ head }} is an example of {{ tail }}."
  - "{{ head }} is the name of {{ tail }}."
IsA:
  - "{{ head }} is a kind of {{ bare_tail }}."
  - "{{ head }} is {{ tail }}."
  - "{{ head }} is a type of {{ bare_tail }}."
LocatedNear:
  - "{{ head }} is often next to the {{ bare_tail }}."
  - "{{ head }} is near {{ tail }}."
LocationOfAction:
  - "People {{ bare_head }} in the {{ bare_tail }}."
  - "{{ head }} takes place in {{ tail }}."
MadeOf:
  - "{{ head }} is made of {{ bare_tail }}."
  - "{{ head }} is made from {{ tail }}."
MotivatedByGoal:
  - "People {{ bare_head }} because they want {{ tail }}."
  - "People {{ bare_head }} in order to {{ bare_tail }}."
  - "People {{ bare_head }} because {{ tail }}."
NotCapableOf:
  - "{{ head }} cannot {{ bare_tail }}."
  - "{{ head }} is unable to {{ bare_tail }}."
NotDesires:
  - "{{ head }} does not want {{ tail }}."
  - "{{ head }} would not like to {{ bare_tail }}."
NotHasA:
  - "{{ head }} has no {{ bare_tail }}."
  - "{{ head }} does not have {{ tail }}."
NotHasProperty:
  - "{{ head }} is not {{ bare_tail }}."
  - "{{ head }} is never {{ bare_tail }}."
NotIsA:
  - "{{ head }} is not a kind of {{ bare_tail }}."
  - "{{ head }} is not {{ tail }}."
NotMadeOf:
  - "{{ head }} is not made of {{ bare_tail }}."
  - "{{ head }} is not made from {{ tail }}."
PartOf:
  - "{{ head }} is part of the {{ bare_tail }}."
  - "{{ head }} is part of {{ tail }}."
  - "{{ tail }} has {{ head }}."
ReceivesAction:
  - "{{ head }} can be {{ bare_tail }}."
  - "{{ head }} is something that you {{ bare_tail }}."
RelatedTo:
  - "{{ head }} is related to {{ tail }}."
  - "{{ head }} has to do with {{ tail }}."
SymbolOf:
  - "{{ head }} is a symbol of {{ tail }}."
  - "{{ head }} stands for {{ tail }}."
Synonym:
  - "Another word for {{ bare_head }} is {{ bare_tail }}."
  - "{{ bare_head }} and {{ bare_tail }} mean the same."
UsedFor:
  - "{{ head }} is used for {{ tail }}."
  - "{{ head }} is used to {{ bare_tail }}."
  - "You can use {{ head }} to {{ bare_tail }}."
