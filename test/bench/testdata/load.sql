CREATE TABLE orders(id INTEGER PRIMARY KEY, customer TEXT, item TEXT, price REAL);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60000)
INSERT INTO orders SELECT i, 'customer ' || (i * 7919 % 5003), printf('item %x', i * 104729 % 65521), i % 997 / 10.0 FROM n;
CREATE INDEX by_customer ON orders(customer);
SELECT count(*) FROM (SELECT customer, group_concat(item), sum(price) FROM orders GROUP BY customer ORDER BY 3);
SELECT count(DISTINCT upper(item) || substr(customer, 10)) FROM orders;
DROP TABLE orders;
