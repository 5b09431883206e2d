name: pubfig
crop: viola_jones
paper_counts: [6472, 60]
obtain: PubFig is a list of URLs, dev_urls.txt. Download them there, one directory per identity.
