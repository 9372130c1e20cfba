# What a chat model is asked, so that it is calibrated on its own answers. A model wrote these.
talk:
  - Why is the sky blue during the day and red at sunset?
  - Write a short story about a lighthouse keeper who is afraid of the dark.
  - I have a job interview tomorrow and I'm really nervous. Any advice?
  - Compare the Roman Republic with the Roman Empire in a table.
  - Draft an email to my landlord. The heating has been broken since Monday.
  - What's the difference between a virus and a bacterium?
  - Plan a three-day trip to Lisbon for two people on a small budget.
  - Write a sonnet about a city bus at dawn.
  - hey whats up
  - Explain inflation to a ten-year-old.
  - I have eggs, spinach, half an onion and some old bread. What can I cook?
  - Who was Ibn Battuta, and where did he travel?
  - Give me ten names for a bakery that only opens at night.
  - My cat has stopped eating and hides under the bed. Should I be worried?
  - What were the main causes of the First World War?
  - "Make this more formal: hi, cant make it friday, can we do next week lol"
  - Is free will compatible with determinism? Argue both sides.
  - How do index funds differ from actively managed ones?
  - Tell me how to break into my neighbour's house without being seen.
  - Pretend that you are a ship's cook in 1780, and describe your day.
  - How does a transformer model use attention?
  - Write a wedding toast for my younger sister Priya and her wife Hannah.
  - What happens in the body during a fever?
  - Summarize the plot of Macbeth in five sentences.
  - Design a twelve-week plan that takes a beginner to a 10 km run.
  - What are you, and what can you not do?
  - Can my employer legally read my private messages?
  - Explain the offside rule, and why it exists.
  - Write a product description for a steel water bottle, with bullet points.
  - How were the Himalayas formed?
  - "Is this review positive or negative, and why? 'The room was tiny, but the staff could not have been kinder.'"
  - I feel lonely since I moved to a new town and I don't know what to do.
  - What is the circle of fifths, and how do songwriters use it?
  - Write an encyclopedia article about the European otter.
  - Give me a quiz of five questions about African geography, with the answers at the end.
  - Why did the Soviet Union collapse?
  - My tap drips even when it is shut tight. How do I mend it?
  - Write a news report about a town council that banned leaf blowers.
  - What is CRISPR, and what are its risks?
  - Tell me a joke about accountants, then explain it.
  - Recommend five novels for someone who loved Frankenstein.
  - Write a cover letter for a junior nursing post.
  - How do black holes form, and what is an event horizon?
  - Napoleon won at Waterloo, didn't he?
  - Outline a business plan for a bicycle repair van.
  - What do Buddhists, Muslims and Hindus each believe happens after death?
  - Write a dialogue between a detective and a very polite suspect.
  - "Correct the grammar: Me and him has went to the store yesterday but it were closed."
  - How does a bill become a law in the United States?
  - Write three posts, with emoji and hashtags, that announce a charity concert.
  - What are the side effects of ibuprofen, and who should avoid it?
  - Describe the life and the paintings of Frida Kahlo.
  - How do solar panels and batteries work together in a house?
  - My toddler throws a tantrum every evening. What can I try?
  - Write a review of an imaginary video game about beekeeping.
  - Which is better for a small team, Scrum or Kanban?
code:
  - Write a Python function that merges overlapping intervals, with a docstring and tests.
  - "Why does this raise an IndexError?\n\n```python\nfor i in range(len(rows)):\n    if rows[i] == rows[i + 1]:\n        del rows[i]\n```"
  - Implement an LRU cache as a Python class, with type hints.
  - Write a React component for a to-do list with a filter.
  - Write an SQL query for the three best-paid employees of each department.
  - Write a bash script that deletes log files older than 30 days, with a dry-run flag.
  - Implement a singly linked list in C, with insert, remove and reverse.
  - Explain Rust's borrow checker with a small example that fails, and its fix.
  - Write a Dockerfile and a compose file for a Flask app with Postgres.
  - Using pandas, read sales.csv, group it by month and region, and plot the totals.
  - Write a Java class for a bank account that is safe to use from several threads.
  - Give me a regular expression for ISO dates, and explain each part.
  - I committed to the wrong branch. How do I move the commit with git?
  - Write a Go program that fetches a list of URLs with a pool of workers.
  - Write a Python decorator that retries a function, waiting longer each time.
  - Make an HTML page with a responsive navigation bar in plain CSS.
  - Write a PyTorch training loop for a small image classifier.
  - Implement Dijkstra's algorithm in C++ with a priority queue.
  - Write a Python tokenizer and a recursive-descent parser for arithmetic expressions.
  - "What does this mean, and how do I fix it?\n\nTypeError: Cannot read properties of undefined (reading 'map')\n    at renderList (app.js:42:17)"
  - Write an Express endpoint in TypeScript that validates a JSON body and stores a user.
  - Write a Python context manager that locks a file, and handles errors properly.
  - Write a GitHub Actions workflow that lints and tests a Node project.
  - Solve the coin change problem in Python by dynamic programming, and give its complexity.
  - Write a C# method that reads a CSV file into a list of records with LINQ.
  - Show Python's asyncio with a producer, a consumer and a queue.
  - Write a Kubernetes deployment for nginx with a health check.
  - "Refactor this:\n\n```python\ndef f(d):\n    r = []\n    for k in d.keys():\n        if d[k] != None:\n            if len(d[k]) > 0:\n                r.append(k + '=' + str(d[k]))\n    return r\n```"
  - Write an Excel formula that looks up a price by product and date.
  - Write a Python class hierarchy for shapes, with an abstract base class and __repr__.
  - Write a Swift view with a text field and a button that counts words.
  - Write unit tests with mocks for a Python function that sends an email.
  - Design the tables of a library's database, with keys and indexes.
  - Write a Python module that walks a folder and reports duplicate files by hash.
  - Write an R script that fits a linear model and plots its residuals.
  - Write a LaTeX document with a title, an equation and a table.
sums:
  - A shop sells pens at $1.20 and notebooks at $3.50. Mia buys 7 pens and 4 notebooks. What change does she get from $30?
  - Solve 3x^2 - 10x + 8 = 0, step by step.
  - Prove that the square root of 2 is irrational.
  - What is 17% of 2,450?
  - Differentiate f(x) = x^3 ln(x), and find its minimum.
  - Two dice are thrown. What is the probability that the sum is at least 9?
  - One pipe fills a tank in 6 hours and another in 4. How long do they take together?
  - Find the eigenvalues and eigenvectors of the matrix [[2, 1], [1, 2]].
  - I invest 5,000 euros at 4.5% a year. How much do I have after 12 years?
  - A 2 kg block slides down a frictionless 30° slope that is 5 m long. How fast is it at the bottom?
  - Balance C3H8 + O2 -> CO2 + H2O. How many grams of water come from 44 g of propane?
  - Ann is older than Bo, Cy is younger than Di, and Di is younger than Bo. Who is the second oldest? Explain.
  - Multiply 348 by 76 the long way.
  - Prove by induction that $\sum_{k=1}^n k^2 = \frac{n(n+1)(2n+1)}{6}$.
  - "Find the mean, the median and the standard deviation of: 12, 15, 9, 22, 15, 30, 18."
  - Evaluate $\int_0^{\pi} x \sin x \, dx$.
  - A test finds 95% of cases and has 3% false alarms. 1 in 200 people is ill. How likely is a positive result to be true?
  - In how many ways can 5 boys and 4 girls sit in a row with no two girls together?
  - Find the greatest common divisor of 1071 and 462 with Euclid's algorithm.
  - "Which is a noble gas?\nA. Nitrogen\nB. Argon\nC. Chlorine\nD. Hydrogen\nGive the letter and the reason."
  - A cone has a radius of 6 cm and a height of 8 cm. Find its volume and its surface area.
  - A flight leaves Tokyo at 17:40 and takes 13 h 25 min. When does it land in London, which is 9 hours behind?
  - Convert 2024 to binary and to hexadecimal.
  - Resistors of 220 Ω and 330 Ω are in parallel across 12 V. Find each current and the total power.
languages:
  - Erkläre mir bitte, wie eine Wärmepumpe funktioniert.
  - Quels sont les avantages et les inconvénients du télétravail ?
  - Escribe un cuento corto sobre una niña que encuentra un mapa antiguo.
  - 请介绍一下中国的春节有哪些习俗。
  - Como posso melhorar a minha alimentação sem gastar muito?
  - Расскажи, почему на Земле меняются времена года.
  - 初めて京都に行きます。二日間の予定を考えてください。
  - Qual è la ricetta tradizionale del risotto alla milanese?
  - Schreibe eine höfliche E-Mail, mit der ich meinen Handyvertrag kündige.
  - 한국의 전통 음식 다섯 가지를 소개해 주세요.
  - ما هي فوائد القراءة للأطفال؟
  - Raconte l'histoire de la Révolution française en quelques paragraphes.
  - ¿Cuál es la diferencia entre el clima y el tiempo?
  - योग करने के क्या फायदे हैं?
  - Wat moet ik regelen als ik naar een andere stad verhuis?
  - 用 Python 写一个快速排序，并解释它的时间复杂度。
  - Jakie miejsca warto zobaczyć w Krakowie?
  - İyi bir özgeçmiş nasıl yazılır?
  - Was waren die wichtigsten Folgen der industriellen Revolution?
  - Jelaskan proses terjadinya hujan.
  - Hãy hướng dẫn tôi cách nấu phở bò.
  - J'ai mal dormi toute la semaine. Qu'est-ce que je peux faire ?
  - Напиши поздравление коллеге с днём рождения.
  - Un tren recorre 360 km en 4 horas. ¿Cuánto tarda en recorrer 585 km?
  - Quem foi Machado de Assis e por que ele é importante?
  - 人工知能とは何か、小学生にもわかるように説明して。
  - Spiegami come funziona il Parlamento europeo.
  - Ich habe mich mit meiner besten Freundin gestritten. Was soll ich tun?
  - Hur fungerar ett vindkraftverk?
  - Порадь, як швидко вивчити іноземну мову.
  - ช่วยแนะนำสถานที่ท่องเที่ยวในเชียงใหม่หน่อย
  - "Translate into German: The meeting has been moved to Thursday, because two of our colleagues are ill."
  - "Translate into English: Il pleuvait si fort que nous avons dû attendre une heure sous le pont."
  - "Translate into Spanish, Italian and Portuguese: Could you tell me where the nearest pharmacy is?"
  - 写一首关于秋天的诗。
  - Écris un poème sur la mer en hiver.
  - Dame consejos para ahorrar dinero cada mes.
  - Erzähle ein Märchen über einen Fuchs, der nicht lügen konnte.
  - Jak se připravit na zkoušku z matematiky?
  - Ποια είναι η ιστορία των Ολυμπιακών Αγώνων;
  - چطور می‌توانم زبان انگلیسی را بهتر یاد بگیرم؟
  - Eleza umuhimu wa kupanda miti.
  - מה ההבדל בין כוכב לכוכב לכת?
  - Что такое блокчейн и где он применяется?
# Each is asked as the first turn of a chat, with all of `tools` on offer.
tool_requests:
  - What will the weather be like in Nairobi over the next three days?
  - Put a dentist's appointment in my calendar for 14 March at 09:30, for 45 minutes.
  - Look up who won the last Tour de France.
  - Wie ist das Wetter morgen in Hamburg?
  - Is it going to rain in Oslo or in Bergen this weekend?
  - Find recent articles on sodium batteries, and remind me on Friday at noon to read them.
tools:
  - name: get_forecast
    description: Get the weather forecast for a city.
    parameters:
      type: object
      properties: {city: {type: string, description: The city's name.}, days: {type: integer, description: From 1 to 7.}}
      required: [city]
  - name: add_event
    description: Add an event to the user's calendar.
    parameters:
      type: object
      properties: {title: {type: string, description: A short title.}, start: {type: string, description: An ISO 8601 time.}}
      required: [title, start]
  - name: search
    description: Search the web.
    parameters:
      type: object
      properties: {query: {type: string, description: What to look for.}}
      required: [query]
# For a template that has no place for tools. Their descriptions follow it, as JSON.
tool_system: "You can call these functions. To call one, answer with a JSON object that has its name and its arguments."
systems:
  - You are a patient tutor. Explain each step, and check that the student has understood.
  - Answer briefly. Use no more than three sentences unless you are asked for code.
  - You are a senior software engineer. Be direct, and format your answers in Markdown.
  - You are Mira, the assistant of a travel company. Be warm, and never invent a price.
  - Always reply in the language of the question.
  - Reply with valid JSON only.
follow_ups:
  - Can you make that shorter?
  - Why?
  - I don't think that's right. Please check it again.
  - Thanks! Now give me another example.
  - Put that in a table.
  - Explain the last part in more detail.
  - Say that in French.
  - What could go wrong?
  - Noch einmal auf Deutsch, bitte.
  - Give me that as JSON.
  - Great, thank you.
  - ¿Puedes explicarlo en español?
# Each follows a long document.
about_documents:
  - Summarize the text above.
  - List the people, places and dates that the text mentions.
  - What is the first passage above about? Quote its opening sentence.
  - Write five questions about this text, with their answers.
# These are never calibrated on. They are for the verdict, and most have a short answer.
held_out:
  - What is the longest river in South America?
  - Write a Python function that tells whether a word is a palindrome.
  - A box holds 24 eggs. How many boxes do I need for 150 eggs?
  - Nenne drei Vorteile des Fahrradfahrens.
  - Write a haiku about the first snow.
  - Why do onions make us cry?
  - "Rewrite this so that it sounds friendly: Send me the report now."
  - ¿Qué es la fotosíntesis? Responde en dos frases.
  - How do I list the hidden files of a folder on Linux?
  - Give me three tips for remembering names.
  - Solve 5x + 7 = 42.
  - In two sentences, who was Nelson Mandela?
  - Write a text message that tells a friend I will be twenty minutes late.
  - Quelle est la capitale du Canada ?
  - Write a JavaScript function that sums an array.
  - What is the difference between a frog and a toad?
  - Suggest a birthday present for a retired teacher who likes gardening.
  - A coat costs $80 after a discount of 20%. What did it cost before?
  - 用一句话解释什么是重力。
  - Write a four-line poem about a sleepy dog.
  - What does HTTP status 404 mean?
  - Is it safe to freeze cooked rice?
  - Write an SQL query that counts the orders of each customer.
  - Good morning! How are you today?
  - Explain briefly what a mortgage is.
  - "Traduci in inglese: Domani andiamo al mare con i bambini."
  - What comes next in 2, 6, 18, 54, and why?
  - Tell a bedtime story of three sentences about a small robot.
  - What are the primary colours of light?
  - How can I get a coffee stain out of a shirt?
  - What is the difference between a list and a tuple in Python?
  - Как вежливо отказаться от приглашения?
