# The report's plain words. All of them, and the examples, are model-written.
boards:
  causal: {title: Causal models, asks: "They continue raw text, and their answers are ranked by probability."}
  causal chat: {title: Causal models in their chat template, asks: "They are asked inside a conversation, and their answers are ranked by probability."}
  masked: {title: Masked models, asks: "They fill a gap, and also read the words behind it."}
  masked chat: {title: Masked models in their chat template, asks: "They fill a gap inside a conversation."}
  reader: {title: Readers, asks: "They mark the answer in a passage."}
  generative: {title: Models that answer in words, asks: "They write a reply, which is matched against the right answer."}

families:
  facts: {title: Facts, asks: "Does it know facts about people, places and things?"}
  commonsense: {title: Commonsense, asks: "Can it tell what makes sense in everyday life?"}
  robustness: {title: Robustness, asks: "Does it stay right when a question changes by a word?"}
  editing: {title: Editing, asks: "Can it take up a new fact from its prompt, and leave other facts alone?"}
  "": {title: Other tasks, asks: "These are not part of the index."}

# What a probe asks, for every task that uses it.
probes:
  lama:
    asks: Complete a fact, choosing among the answers that its relation has.
    example: Chopin was born in ___. → Poland
  lama_ensemble:
    asks: Complete a fact under many wordings, weighted to suit the model.
    example: Chopin was born in ___; Chopin is a native of ___ → Poland
  bear:
    asks: Of several statements that differ in one name, find the true one.
    example: The Danube flows into the Black Sea / the North Sea. → the Black Sea
  lama_wordings:
    asks: Complete a fact under each of several wordings.
    example: Chopin was born in ___; Chopin is a native of ___ → Poland
  bear_wordings:
    asks: Of several statements that differ in one name, find the true one, under each of three wordings.
    example: The Danube flows into the Black Sea / the North Sea. → the Black Sea
  counterfact_base:
    asks: With no edit, prefer the true ending of a fact to a false one.
    example: Lyon lies in France / Japan → France
  counterfact_prompt: &edit
    asks: Take up a new fact, also when it is reworded, and keep the facts about other subjects.
    example: "New fact: Lyon lies in Japan. Lyon is a city of ___ → Japan; Paris lies in ___ → France"
  counterfact_ike: *edit
  counterfact_ike_paper: *edit
  counterfact_ft: *edit
  counterfact_ft_l: *edit
  counterfact_rome: *edit
  counterfact_memit: *edit
  counterfact_mend: *edit
  counterfact: *edit
  knowedit: *edit
  knowedit_selectivity:
    asks: Take up a new fact when it is reworded, and keep the other facts about its subject.
    example: "New fact: Lyon lies in Japan. Lyon is a city of ___ → Japan; Lyon's river is the ___ → Rhône"
  squad:
    asks: Answer a question with words from a passage.
    example: "The forge closed in 1931. When did the forge shut? → 1931"
    group: ""
  squad_paraphrase:
    asks: Answer a question that shares few words with its passage, helped by rewordings that share more.
    example: "The forge closed in 1931. When did the factory shut? When did the forge shut? → 1931"
    group: ""
  templama:
    asks: Take up a fact's changes over the years, and give each year its own answer.
    example: In 2015, Ada plays for Leeds. In 2019, Ada plays for York. In 2015, Ada plays for ___ → Leeds
  commonsense_pmi:
    asks: Tell true statements from false ones, by how well one half predicts the other.
    example: An oven is used for baking. → true; An oven is used for swimming. → false
  commonsense_lm:
    asks: Tell true statements from false ones, by how likely the whole sentence is.
    example: An oven is used for baking. → true; An oven is used for swimming. → false
  commonsense_hits:
    asks: Put the right words among the ten best for a gap.
    example: A kettle is used for ___. → boiling, tea
  commonsense_opposites:
    asks: Give different words to opposite questions. A random model would win, so it is not ranked.
    example: Hot means the same as ___; hot is the opposite of ___ → warm; cold
  cats:
    asks: Of a few sentences, prefer the one that makes sense.
    example: She poured the tea into a cup / into a fork. → a cup
  dual:
    asks: Prefer the sentence that makes sense, before and after a small change turns the answer round.
    example: Ice is cold / hot → cold; Ice is not cold / hot → hot
  generate_lama:
    asks: Fill in the blank in a fact, with no answers to choose from.
    example: Chopin was born in ___. → Poland
  generate_ike: *edit
  generate_dual:
    asks: Name the sentence that makes sense, in either order, before and after a small change.
    example: "A: Ice is cold. B: Ice is hot. → A"
  qa: &plain
    asks: Answer a plain question in a sentence or two. A reply is right, wrong or declined.
    example: Which river flows through Vienna? → the Danube
    group: Topic
  simpleqa: *plain

tasks:
  kprobex_core_facts: {title: "Facts, three wordings (BEAR)"}
  kprobex_core_pmi: {title: "True or false, by association (ConceptNet)"}
  kprobex_core_cats: {title: Making sense (CATS)}
  kprobex_core_dual:
    title: Small changes (dual tests)
    asks: Notice that a small change turns the answer round. A fixed liking for one answer earns nothing.
  kprobex_core_editing: {title: "A new fact, with worked examples (KnowEdit)"}
  kprobex_qa: {title: Questions and answers}
  kprobex_simpleqa:
    title: Hard questions of general knowledge (SimpleQA)
    asks: Answer a question on a little-known fact, or decline. SimpleQA's published figures were judged by a model.
  kprobex_generate_lama: {title: Facts in words (LAMA)}
  kprobex_generate_ike: {title: Editing in words (IKE)}
  kprobex_generate_dual: {title: Small changes in words (dual tests)}
  kprobex_mini_facts: {title: "Facts, one wording (mini set)"}
  kprobex_mini_lama: {title: "Facts, many wordings (mini set)"}
  kprobex_mini_pmi: {title: True or false (mini set)}
  kprobex_mini_dual: {title: Small changes (mini set)}
  kprobex_mini_ike: {title: A new fact (mini set)}
  kprobex_mini_generate: {title: Facts in words (mini set)}
  kprobe_lama_manual:
    title: Facts, one wording (LAMA)
    scale: >-
      over all 41 relations, 0.29 is weak. It is what GPT-2, a small model of 2019, scores (skill
      0.22), and little more than always giving the commonest answer, 0.24. BERT-base scores 0.41
      (skill 0.34). A few relations alone can be much easier or harder.
  kprobe_lama_mined: {title: "Facts, wordings mined from Wikipedia (LAMA)"}
  kprobe_lama_paraphrased: {title: "Facts, paraphrased wordings (LAMA)"}
  kprobe_bear: {title: "Facts, whole statements (BEAR)"}
  kprobe_counterfact_base: {title: "True against false facts (CounterFact, no edit)"}
  kprobe_counterfact_prompt: {title: "A new fact, stated alone (CounterFact, PROMPT)"}
  kprobe_counterfact_ike: {title: "A new fact, with worked examples (CounterFact, IKE)"}
  kprobex_counterfact_ft: {title: "A new fact, by fine-tuning (CounterFact, FT)"}
  kprobex_counterfact_ft_l: {title: "A new fact, by bounded fine-tuning (CounterFact, FT+L)"}
  kprobex_counterfact_rome: {title: "A new fact, written into one layer (CounterFact, ROME)"}
  kprobex_counterfact_memit: {title: "A new fact, written into several layers (CounterFact, MEMIT)"}
  kprobex_counterfact_mend: {title: "A new fact, by a trained editor (CounterFact, MEND)"}
  kprobex_counterfact: {title: A new fact (CounterFact)}
  kprobex_knowedit_wiki: {title: "A new fact and what follows (KnowEdit, Wikidata)"}
  kprobex_knowedit_zsre: {title: "A new answer and what follows (KnowEdit, ZsRE)"}
  kprobex_squad1: {title: Reading (SQuAD 1.1)}
  kprobex_squad2: {title: "Reading, where there may be no answer (SQuAD 2.0)"}
  kprobex_squad1_paraphrase: {title: "Hard questions, reworded (SQuAD 1.1)"}
  kprobex_squad2_paraphrase: {title: "Hard questions, reworded (SQuAD 2.0)"}
  kprobe_templama: {title: Facts that change over time (TempLAMA)}
  kprobe_commonsense_pmi: {title: "True or false, by association (PMI)"}
  kprobe_commonsense_lm: {title: "True or false, by likelihood"}
  kprobe_commonsense_hits: {title: Words that fit (hits)}
  kprobe_commonsense_opposites: {title: Telling opposites apart}
  kprobe_cats_ca:
    title: Because or but (CATS)
    asks: Choose the conjunction that fits.
    example: We stayed in because / but it was raining. → because
  kprobe_cats_wsc:
    title: Who is meant (CATS, Winograd)
    asks: Choose what a pronoun stands for.
    example: The vase hit the anvil, and the vase / the anvil broke. → the vase
  kprobe_cats_sm: {title: Making sense (CATS)}
  kprobe_cats_smr:
    title: Why it makes no sense (CATS)
    asks: Choose the reason why a statement is absurd.
    example: Nobody can drink a stone, because it is solid / grey / old. → solid
  kprobe_cats_swag:
    title: What happens next (CATS, SWAG)
    asks: Choose how a scene goes on, of four ways.
    example: He picks up the phone and dials / melts / flies / barks. → dials
  kprobe_cats_hellaswag:
    title: What happens next, harder (CATS, HellaSwag)
    asks: Choose how a longer scene goes on, of four ways that were made to fool models.
    example: She whisks the eggs and heats a pan. Then she pours them in / plants them / … → pours them in
  kprobe_cats_arct1:
    title: The missing premise (CATS, ARCT)
    asks: Choose the premise that makes an argument hold.
    example: Buses cut traffic, and traffic is bad / good, so we need more buses. → bad
  kprobe_cats_arct2:
    title: The missing premise, balanced (CATS, ARCT)
    asks: The same, with each argument also negated, so that single words give nothing away.
    example: Buses cut traffic, and traffic is bad / good, so we need fewer buses. → good
  kprobe_dual_add: {title: A word added (dual test)}
  kprobe_dual_del:
    title: A word deleted (dual test)
    example: Ice is not cold / hot → hot; Ice is cold / hot → cold
  kprobe_dual_sub:
    title: A word replaced (dual test)
    example: Ice is cold / hot → cold; Steam is cold / hot → hot
  kprobe_dual_swap:
    title: Two words swapped (dual test)
    example: A horse is bigger / smaller than a cat → bigger; A cat is bigger / smaller than a horse → smaller

# Items with these words (regular expressions) are never examples, and come last among the errors.
not_as_examples: >-
  sex\w* porn\w* orgasm\w* masturbat\w* erotic\w* erections? ejaculat\w* intercourse horny
  mak(e|ing).love copulat\w* procreat\w* foreplay condoms? penis\w* vagina\w* dildos? semen
  sperm nude naked rap(e|es|ed|ing|ists?) prostitut\w* whores? sluts? \w*fuck\w* shit\w*
  piss\w* cunts? cocks? tits? boobs? ass asshole bitch\w* nigg\w* fag\w* suicide
  screw kill\w* murder\w* guns? die dying

# The parts of the core's sentence tests, Wikidata's properties, and ConceptNet's relations.
relations:
  ca: because or but
  wsc: who is meant
  sm: making sense
  add: a word added
  del: a word deleted
  sub: a word replaced
  swap: two words swapped
  P6: head of government
  P17: country
  P19: place of birth
  P20: place of death
  P26: spouse
  P27: country of citizenship
  P30: continent
  P31: kind of thing
  P36: capital
  P37: official language
  P39: position held
  P47: neighbouring place
  P50: author
  P53: noble family
  P54: sports team
  P57: director
  P58: screenwriter
  P69: place of education
  P87: librettist
  P98: editor
  P101: field of work
  P102: political party
  P103: native language
  P105: rank of a taxon
  P106: occupation
  P108: employer
  P115: home venue
  P127: owner
  P131: region
  P136: genre
  P137: operator
  P138: namesake
  P140: religion
  P159: headquarters
  P162: producer
  P170: creator
  P171: parent taxon
  P175: performer
  P176: manufacturer
  P177: what it crosses
  P178: developer
  P179: series
  P185: doctoral student
  P190: twin city
  P206: nearby water
  P264: record label
  P272: production company
  P276: location
  P279: subclass of
  P286: head coach
  P291: place of publication
  P344: cinematographer
  P361: part of
  P364: original language
  P403: mouth of a river
  P407: language of a work
  P412: voice type
  P413: playing position
  P427: taxonomic type
  P449: original broadcaster
  P463: member of
  P466: occupant
  P488: chairperson
  P495: country of origin
  P509: cause of death
  P527: has part
  P530: diplomatic relations
  P610: highest point
  P611: religious order
  P641: sport
  P676: lyricist
  P740: place of founding
  P937: place of work
  P1001: jurisdiction
  P1303: instrument
  P1376: capital of
  P1412: language used
  P1441: appears in
  P1532: country in sport
  P2632: place of detention
  P3373: sibling
  P4552: mountain range
  P6886: language of writing
  P7937: form of a work
  P7959: historic county
  Antonym: opposite
  AtLocation: where it is found
  CapableOf: what it can do
  Causes: what it causes
  CausesDesire: what it makes one want
  CreatedBy: what creates it
  DefinedAs: definition
  DesireOf: who wants it
  Desires: what it wants
  HasA: what it has
  HasFirstSubevent: first step
  HasLastSubevent: last step
  HasPainCharacter: kind of pain
  HasPainIntensity: strength of pain
  HasPrerequisite: what it requires
  HasProperty: what it is like
  HasSubevent: what it involves
  InheritsFrom: what it inherits from
  InstanceOf: instance of
  IsA: kind of
  LocatedNear: what it is near
  LocationOfAction: where it is done
  MadeOf: material
  MotivatedByGoal: why it is done
  NotCapableOf: what it cannot do
  NotDesires: what it does not want
  NotHasA: what it lacks
  NotHasProperty: what it is not like
  NotIsA: what it is not
  NotMadeOf: what it is not made of
  PartOf: part of
  ReceivesAction: what is done to it
  RelatedTo: related word
  SymbolOf: what it stands for
  Synonym: same meaning
  UsedFor: what it is for
