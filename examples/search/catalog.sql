-- The products are made up. The museums are real.
CREATE VIRTUAL TABLE products USING fts5(name, description, price UNINDEXED, tokenize = 'porter');
INSERT INTO products VALUES
    ('Wireless headphones', 'Over-ear, noise cancelling, 30 hours on a charge', 179.00),
    ('Wireless earbuds', 'In-ear headphones with a charging case', 59.00),
    ('Studio headphones', 'Wired, closed back, with a 3 m cable', 99.00),
    ('Mechanical keyboard', 'Tenkeyless, USB-C, quiet switches', 89.50),
    ('Wireless mouse', 'Bluetooth, for either hand', 24.99),
    ('27-inch monitor', '4K panel with USB-C charging', 329.00),
    ('Laptop stand', 'Folding aluminium', 34.00),
    ('Trail running shoes', 'Waterproof, with a deep tread', 119.00),
    ('Rain jacket', 'Waterproof shell that packs into its pocket', 84.00),
    ('Coffee grinder', 'Steel burrs, 40 settings', 139.00);

CREATE VIRTUAL TABLE museums USING fts5(name, city, subjects, tokenize = 'porter');
INSERT INTO museums VALUES
    ('Louvre', 'Paris', 'art, painting, sculpture, antiquities'),
    ('Musée d''Orsay', 'Paris', 'art, impressionist painting'),
    ('Cité des sciences et de l''industrie', 'Paris', 'science, technology'),
    ('British Museum', 'London', 'history, archaeology, antiquities'),
    ('Natural History Museum', 'London', 'science, nature, dinosaurs'),
    ('Tate Modern', 'London', 'modern and contemporary art'),
    ('Museum of Modern Art', 'New York', 'modern art, design, film'),
    ('American Museum of Natural History', 'New York', 'science, nature, dinosaurs, space'),
    ('Palace Museum', 'Beijing', 'imperial history, ceramics, painting'),
    ('Shanghai Museum', 'Shanghai', 'ancient Chinese art, bronzes, ceramics'),
    ('Rijksmuseum', 'Amsterdam', 'Dutch art and history, painting'),
    ('Deutsches Museum', 'Munich', 'science, technology, aviation');
